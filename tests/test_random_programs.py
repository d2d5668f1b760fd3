"""Random programs with views, writes, mixed dtypes, broadcasts, NaN and infinity."""

import torch
from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st

from tests.helpers import assert_close, on_xla, xla

DTYPES = ["float32", "float64", "float16", "int64", "int32", "uint8", "bool"]
# Inputs are small whole numbers, so results are exact and any difference is a real one.
EXPRESSIONS = [
    *("{a} + {b}", "{a} - {b}", "{a} * {b}", "{a} * 0.5", "{a} + 3", "{a}.abs()", "{a}.relu()"),
    *("torch.maximum({a}, {b})", "torch.where({a} > {b}, {a}, {b})", "{a} == {b}", "{a} // 2"),
    *(
        "{a}.amax(0, keepdim=True)",
        "{a}.amin(1, keepdim=True)",
        "{a}.double().sum(0, keepdim=True)",
    ),
    *(
        "{a}.double()",
        "{a}.float()",
        "{a}.isnan()",
        "{a}.clamp(-2, 2)",
        "{a}.flip(0)",
        "{a}.clone()",
    ),
    *("{a}.T", "{a}[:1]", "{a}[:, -1:]", "{a}.diagonal()[None]", "{a}.argmax(1, keepdim=True)"),
    *("{a}.T.reshape({a}.shape)", "{a}.roll(1, 1)", "{a}.sort(dim=1, stable=True).values"),
]
WRITES = [
    "{a}.add_(1)",
    "{a}[0].zero_()",
    "{a}[:, ::2].mul_(2)",
    "{a}.copy_({b} * 1)",
    "{a}.T[1:].fill_(3)",
]


@st.composite
def programs(draw):
    names, lines = ["x", "y"], []
    for _ in range(draw(st.integers(2, 8))):
        operands = {letter: draw(st.sampled_from(names)) for letter in "ab"}
        if draw(st.integers(0, 3)) == 0:
            lines.append(draw(st.sampled_from(WRITES)).format(**operands))
        else:
            names.append(f"t{len(names)}")
            lines.append(f"{names[-1]} = {draw(st.sampled_from(EXPRESSIONS)).format(**operands)}")
    return "def program(x, y):\n    " + "\n    ".join([*lines, f"return {', '.join(names)}, x * 2"])


def make_inputs(size, dtypes, seed):
    generator = torch.Generator().manual_seed(seed)
    inputs = []
    for dtype, rows in zip(dtypes, (size, size if seed % 2 else 1), strict=True):
        tensor = torch.randint(-3, 4, (rows, size), generator=generator).to(getattr(torch, dtype))
        for special in ("nan", "inf", "-inf") if tensor.is_floating_point() else ():
            tensor.view(-1)[torch.randint(tensor.numel(), (), generator=generator)] = float(special)
        inputs.append(tensor)
    return inputs


def sharing(tensors):
    addresses = [tensor.untyped_storage().data_ptr() for tensor in tensors]
    return [addresses.index(address) for address in addresses]


def accepted_by_eager(program, inputs):
    try:
        return program(*inputs)
    except (RuntimeError, NotImplementedError):
        return None


@settings(
    max_examples=60,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
@given(
    programs(),
    st.sampled_from([3, 80]),
    st.tuples(*[st.sampled_from(DTYPES)] * 2),
    st.integers(0, 99),
)
def test_random_programs_equal_eager(source, size, dtypes, seed):
    namespace = {"torch": torch}
    exec(source, namespace)
    expected = accepted_by_eager(namespace["program"], make_inputs(size, dtypes, seed))
    assume(expected is not None)
    torch._dynamo.reset()
    with on_xla(executions=1):
        actual = xla(namespace["program"])(*make_inputs(size, dtypes, seed))
    assert_close(actual, expected, rtol=0, atol=0)
    assert sharing(actual) == sharing(expected)
