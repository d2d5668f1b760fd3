"""Running one entry in eager and on the backend, and giving the verdict."""

import contextlib
import functools
import warnings

import torch
import torch._dynamo
from scipy.stats import ks_2samp
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from dynamo_xla import GraphBreakError, metrics
from tests import hardware, padding_helpers
from tests.conformance import cases, exceptions

LOWERED, VIEW, FELL_BACK, WRONG = "lowered", "view", "fell back", "wrong"
EXCLUDED, TORCH_FAILS = "excluded", "torch fails too"

#: (rtol, atol). The other dtypes use torch.testing's defaults.
_TOLERANCES = {torch.float32: (1e-4, 1e-5), torch.complex64: (1e-4, 1e-5)}
#: Larger samples take minutes to draw often enough.
_LARGEST_DRAW = 100_000
_DRAWS = 300
_SIGNIFICANCE = 1e-6


def _run_all(calls):
    return [function(*args, **kwargs) for function, args, kwargs in calls]


def _forward(run, calls):
    return run([(call.function, call.args, call.kwargs) for call in calls])


def _tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _state(call):
    is_module = isinstance(call.function, torch.nn.Module)
    owned = [*call.function.parameters(), *call.function.buffers()] if is_module else []
    return _tensors((call.args, call.kwargs)) + owned


def _loss(call, output):
    parts = [t for t in _tensors(call.differentiable_part(output)) if t.requires_grad]
    parts = [t.to_dense() for t in parts]
    parts = [torch.view_as_real(t.resolve_conj()) if t.is_complex() else t for t in parts]
    return sum(
        (t * torch.linspace(-1, 2, t.numel(), device=t.device).view(t.shape)).sum() for t in parts
    )


def _observe(run, calls, name):
    """For each call: its outputs, its inputs afterwards, and their gradients."""
    outputs = _forward(run, calls)
    loss = sum(map(_loss, calls, outputs))
    if isinstance(loss, torch.Tensor):
        loss.backward()
    canonical = exceptions.CANONICAL.get(name, (lambda call, output: output,))[0]
    return [
        {
            "output": canonical(call, output),
            "inputs": _state(call),
            "gradient": [_gradient(t) for t in _state(call) if t.requires_grad and t.is_leaf],
        }
        for call, output in zip(calls, outputs, strict=True)
    ]


def _gradient(tensor):
    return (torch.zeros_like(tensor) if tensor.grad is None else tensor.grad).to_dense()


def _usable(name, calls):
    """The calls that eager accepts, apart by whether they draw random numbers."""
    fixed, drawing = [], []
    for call in calls:
        before = hardware.random_state()
        with contextlib.suppress(Exception):
            _observe(_run_all, [call.fresh()], name)
            (fixed if torch.equal(before, hardware.random_state()) else drawing).append(call)
    return fixed, [call for call in drawing if _size(call) <= _LARGEST_DRAW]


def _size(call):
    return sum(tensor.numel() for tensor in _tensors(call.args))


def _check_metadata(actual, expected, name, check_strides):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), (
        f"{actual.dtype}{list(actual.shape)}, not {expected.dtype}{list(expected.shape)}"
    )
    if check_strides and expected.layout == torch.strided and expected.numel():
        strides = zip(actual.stride(), expected.stride(), expected.shape, strict=True)
        assert name in exceptions.OTHER_STRIDES or all(a == e for a, e, n in strides if n > 1), (
            f"strides {actual.stride()}, not {expected.stride()}, for {list(expected.shape)}"
        )


def _compare(name, dtype, actual, expected, values=True):
    for index, (ours, eager) in enumerate(zip(actual, expected, strict=True)):
        for part in eager:
            try:
                for a, e in zip(tree_leaves(ours[part]), tree_leaves(eager[part]), strict=True):
                    if isinstance(e, torch.Tensor):
                        _check_metadata(a, e, name, part == "output")
                    if values and e is not None:
                        _compare_values(name, dtype, part, a, e)
            except AssertionError as error:
                raise AssertionError(f"sample {index}, {part}: {error}") from None


def _compare_values(name, dtype, part, actual, expected):
    if isinstance(expected, torch.dtype | torch.device | str):
        assert actual == expected, f"{actual}, not {expected}"
        return
    rtol, atol = _TOLERANCES.get(getattr(expected, "dtype", None), (None, None))
    if isinstance(expected, torch.Tensor) and (wider := exceptions.tolerance(name, dtype, part)):
        finite = expected.detach().to_dense().to(torch.complex128).abs().nan_to_num(0, 0, 0)
        largest = float(finite.max()) if finite.numel() else 0
        if expected.is_floating_point() or expected.is_complex():
            rtol, atol = wider, wider * max(largest, 1)
        elif dtype == "uint8":
            rtol, atol = 0, wider * 256
    torch.testing.assert_close(actual, expected, rtol=rtol, atol=atol, equal_nan=True)


def _summaries(run, calls):
    """Per draw and call: three numbers that depend on every element of the result."""
    rows = []
    for _ in range(_DRAWS):
        row = []
        for output in _forward(run, [call.fresh() for call in calls]):
            parts = [torch.view_as_real(t) if t.is_complex() else t for t in _tensors(output)]
            flat = (
                torch.cat([t.detach().double().flatten() for t in parts]).cpu().nan_to_num().asinh()
            )
            row += [flat.sum(), flat.square().sum(), (flat * torch.arange(len(flat)).cos()).sum()]
        rows.append(torch.stack(row))
    return torch.stack(rows).T


def _compare_distributions(compiled, calls):
    for index, (ours, eager) in enumerate(
        zip(_summaries(compiled, calls), _summaries(_run_all, calls), strict=True)
    ):
        # Equal outcomes must count as ties, whatever their rounding.
        slack = 0.02 * max(float(eager.std()), 0.02 * float(eager.abs().max()), 1e-3)
        p = min(
            ks_2samp(ours + slack, eager, alternative="greater").pvalue,
            ks_2samp(ours - slack, eager, alternative="less").pvalue,
        )
        assert p > _SIGNIFICANCE, f"sample {index // 3}: another distribution (p = {p:.1e})"


def _check(name, dtype, backend, fixed, drawing, route):
    """Raises if the backend differs from eager. Returns the outputs and their calls."""
    torch._dynamo.reset()
    if route == padding_helpers.EXPORTED:
        return _check_exported(name, dtype, backend, fixed)
    compile = functools.partial(padding_helpers.compile_padded, route=route)
    if route == padding_helpers.STATIC:
        compile = functools.partial(torch.compile, dynamic=False)
    compiled, seen = compile(_run_all, backend=backend), []
    for calls in filter(None, (fixed, drawing)):
        ours = [call.fresh() for call in calls]
        expected = _observe(_run_all, [call.fresh() for call in calls], name)
        actual = _observe(compiled, ours, name)
        has_values = name not in exceptions.UNINITIALISED
        _compare(name, dtype, actual, expected, has_values and calls is fixed)
        if calls is drawing and name not in exceptions.CANONICAL:
            _compare_distributions(compiled, calls)
        elif calls is drawing:  # an algorithm that only starts from random numbers
            _compare(
                name, dtype, *([{"output": x["output"]} for x in xs] for xs in (actual, expected))
            )
        seen += actual
    return seen


def _check_exported(name, dtype, backend, calls):
    """A bundle has no gradients, and its results are contiguous."""
    canonical = exceptions.CANONICAL.get(name, (lambda call, output: output,))[0]

    def run(calls):
        leaves, structure = tree_flatten([(call.args, call.kwargs) for call in calls])

        def function(*tensors):
            given = iter(tensors)
            filled = [next(given) if isinstance(x, torch.Tensor) else x for x in leaves]
            pairs = zip(calls, tree_unflatten(filled, structure), strict=True)
            return [
                _tensors(canonical(c, c.function(*args, **kwargs))) for c, (args, kwargs) in pairs
            ]

        return function, [x.detach() for x in _tensors(leaves)]

    function, tensors = run([call.fresh() for call in calls])
    expected = [{"results": each} for each in function(*tensors)]
    function, tensors = run([call.fresh() for call in calls])
    actual = [
        {"results": each} for each in padding_helpers.through_a_bundle(function, backend)(*tensors)
    ]
    _compare(name, dtype, actual, expected, name not in exceptions.UNINITIALISED)
    return []


def _only_views(seen):
    for each in seen:
        inputs = {t.untyped_storage().data_ptr() for t in each["inputs"]}
        if any(t.untyped_storage().data_ptr() not in inputs for t in _tensors(each["output"])):
            return False
    return True


def first_line(error):
    return " ".join(f"{type(error).__name__}: {error}".split())[:400]


def judge(name, dtype, samples, route=padding_helpers.STATIC):
    """The verdict on one entry in one dtype, and a detail."""
    entry, name = (
        name,
        name.removeprefix("reference:").removeprefix("sized:"),
    )  # an op's exceptions hold for both
    if reason := exceptions.exclusion(entry, dtype) or exceptions.exclusion(name, dtype):
        return EXCLUDED, reason
    with warnings.catch_warnings(), torch._dynamo.config.patch(allow_rnn=True):
        warnings.simplefilter("ignore")
        fixed, drawing = _usable(name, cases.calls(entry, dtype, samples))
        if not fixed and not drawing:
            return EXCLUDED, "eager accepts none of the samples"
        counters = torch._dynamo.utils.counters
        counters.clear()
        metrics.reset()
        try:
            with padding_helpers.poisoned() as sizes:
                seen = _check(name, dtype, "xla", fixed, drawing, route)
        except AssertionError as error:
            return WRONG, first_line(error) + _also(name, dtype, fixed, drawing, route)
        except Exception as error:
            if route == padding_helpers.EXPORTED and isinstance(error, GraphBreakError):
                return FELL_BACK, first_line(error)  # refused, with its reason
            same = _failure(name, dtype, fixed, drawing, route) is type(error)
            return TORCH_FAILS if same else WRONG, first_line(error)
    counts = metrics.snapshot()
    breaks = [*counters["graph_break"], *counters["unimplemented"]]
    if counts.fallbacks or breaks:
        return FELL_BACK, ", ".join(counts.fallbacks) or breaks[0].partition("\n")[0]
    if counts.executions:
        return LOWERED, "; ".join(padding_helpers.static_reasons(sizes))
    return (VIEW, "") if _only_views(seen) else (FELL_BACK, "nothing reached the backend")


def _failure(name, dtype, fixed, drawing, route):
    """The type of the exception that torch's own tracing backend ends with, if any."""
    try:
        _check(name, dtype, "aot_eager", fixed, drawing, route)
    except Exception as error:
        return type(error)
    return None


def _also(*case):
    return " [aot_eager differs too]" if _failure(*case) else ""
