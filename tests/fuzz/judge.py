"""Running one program in eager and on XLA, and making a failing one small."""

import dataclasses
import functools
import warnings

import torch

import dynamo_xla
from dynamo_xla import metrics
from tests import hardware, padding_helpers
from tests.fuzz.programs import GRADIENTS, INFERENCE, STEP

AGREES, FELL_BACK, WRONG = "agrees", "agrees, but fell back", "wrong"
REFUSED = "export refuses it"
#: The fault is then in torch's tracing, or the program has no gradient.
TORCH_DIFFERS, EAGER_REFUSES = "aot_eager differs too", "eager refuses it"

#: Relative to an element, and to the largest finite one.
_TOLERANCES = {
    torch.float64: (1e-7, 1e-9),
    torch.float32: (1e-4, 1e-5),
    torch.complex64: (1e-4, 1e-5),
    torch.float16: (2**-9, 2**-11),
    torch.bfloat16: (2**-6, 2**-8),
}


def _loss(results):
    parts = [x.double() for x in results if x.requires_grad and not x.is_complex()]
    return sum(
        (x * (torch.arange(x.numel(), device=x.device) % 3 - 0.5).view(x.shape)).sum()
        for x in parts
    )


def _observe(program, compile, compile_step):
    inputs, function = program.make_inputs(hardware.device), program.function()
    if program.mode == INFERENCE:
        results = compile(function)(*inputs)
        addresses = [x.untyped_storage().data_ptr() for x in (*inputs, *results) if x.numel()]
        return {"results": results, "inputs": inputs}, [*map(addresses.index, addresses)]
    weights = [x.requires_grad_() for x in inputs if x.is_floating_point()]
    if program.mode == GRADIENTS:
        results = compile(function)(*inputs)
        _loss(results).backward()
    else:
        optimizer = eval(program.optimizer, vars(torch.optim).copy(), {"weights": weights})

        def step(*inputs):
            optimizer.zero_grad()
            results = function(*inputs)
            _loss(results).backward()
            optimizer.step()
            return [x.detach() for x in results]

        results = compile_step(step)(*inputs)
    grads = [torch.zeros_like(x) if x.grad is None else x.grad for x in weights]
    return {"results": results, "gradients": grads, "inputs": inputs}, []


def _tolerance(program, part, dtype):
    """A gradient that has passed through float32 is no more exact than that."""
    is_narrowed = (
        part != "results"
        and program.mode != INFERENCE
        and any(".float()" in line for line in program.lines)
    )
    return _TOLERANCES.get(
        torch.float32 if is_narrowed and dtype == torch.float64 else dtype, (0, 0)
    )


def _difference(program, actual, expected):
    if expected[1] not in (None, actual[1]):
        return f"memory is shared as {actual[1]}, not {expected[1]}"
    for part, tensors in expected[0].items():
        for index, (ours, eager) in enumerate(zip(actual[0][part], tensors, strict=True)):
            ours, eager = ours.detach(), eager.detach()
            rtol, atol = _tolerance(program, part, eager.dtype)
            if atol and eager.numel():
                atol *= max(float(eager.abs().double().nan_to_num(0, 0, 0).max()), 1)
            try:
                torch.testing.assert_close(ours, eager, rtol=rtol, atol=atol, equal_nan=True)
            except AssertionError as error:
                return f"{part}[{index}]: {' '.join(str(error).split())[:240]}"
    return None


def _problem(program, expected, compile, compile_step):
    torch._dynamo.reset()
    try:
        return _difference(program, _observe(program, compile, compile_step), expected)
    except Exception as error:
        return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"


def _step_compiler(route):
    def compile_step(step):
        compiled = dynamo_xla.compile(step, buckets=padding_helpers.BUCKETS[route])
        return lambda *inputs: compiled(*padding_helpers.symbolic(inputs))

    return dynamo_xla.compile if route == padding_helpers.STATIC else compile_step


def _compiler(route, backend, fullgraph=True):
    if route == padding_helpers.EXPORTED:
        return functools.partial(padding_helpers.through_a_bundle, backend=backend)
    compile = (
        torch.compile
        if route == padding_helpers.STATIC
        else functools.partial(padding_helpers.compile_padded, route=route)
    )
    return functools.partial(compile, backend=backend, fullgraph=fullgraph)


def judge(program, route=padding_helpers.STATIC):
    """The verdict, and a detail."""
    if route == padding_helpers.EXPORTED and program.mode == INFERENCE:
        # Whether `reshape` gives a view is fixed by the example, which is contiguous.
        dense = tuple(dataclasses.replace(each, layout="dense") for each in program.inputs)
        program = dataclasses.replace(program, inputs=dense)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            expected = _observe(program, lambda f: f, lambda f: f)
        except (
            RuntimeError,
            AttributeError,
            NameError,
            IndexError,
            TypeError,
            ValueError,
            ZeroDivisionError,
        ) as error:
            return EAGER_REFUSES, type(error).__name__
        metrics.reset()
        if (
            route == padding_helpers.EXPORTED
        ):  # a bundle has no gradients, and its results share no memory
            route = route if program.mode == INFERENCE else padding_helpers.PADDED
            expected = expected[0], None
        with padding_helpers.poisoned():
            problem = _problem(program, expected, _compiler(route, "xla"), _step_compiler(route))
        if route == padding_helpers.EXPORTED and (problem or "").startswith("GraphBreakError"):
            return REFUSED, problem
        counts = metrics.snapshot()
        if problem is None:
            is_split = program.mode == STEP and counts.executions != 1
            has_fallen_back = counts.fallbacks or is_split
            return (FELL_BACK, ", ".join(counts.fallbacks)) if has_fallen_back else (AGREES, "")
        torchs = _compiler(route, "aot_eager"), _compiler(route, "aot_eager", fullgraph=False)
        with torch._dynamo.config.patch(trace_autograd_ops=True):
            theirs = _problem(program, expected, *torchs)
    return TORCH_DIFFERS if theirs and theirs[:12] == problem[:12] else WRONG, problem


def _smaller(program):
    replace, lines, inputs = dataclasses.replace, program.lines, program.inputs
    if len(program.results) > 1:
        yield from (replace(program, results=(name,)) for name in program.results)
    if program.mode != INFERENCE:
        yield replace(program, mode=INFERENCE)
    for at in reversed(range(len(lines))):
        yield replace(program, lines=lines[:at] + lines[at + 1 :])
    for at, each in enumerate(inputs):
        yield replace(program, inputs=inputs[:at] + inputs[at + 1 :])
        plainer = [replace(each, layout="dense"), replace(each, has_edge_values=False)]
        for simple in (candidate for candidate in plainer if candidate != each):
            yield replace(program, inputs=(*inputs[:at], simple, *inputs[at + 1 :]))
    for size in sorted({n for each in inputs for n in each.shape if n > 3}, reverse=True):
        shapes = [tuple(3 if n == size else n for n in each.shape) for each in inputs]
        shrunk = (replace(each, shape=shape) for each, shape in zip(inputs, shapes, strict=True))
        yield replace(program, inputs=tuple(shrunk))


def shrink(program, is_failing=lambda program: judge(program)[0] == WRONG):
    """Drop results, lines, inputs and sizes for as long as it still fails."""
    while (smaller := next(filter(is_failing, _smaller(program)), None)) is not None:
        program = smaller
    return program
