"""An op's `error_inputs`: where eager refuses its arguments, so must the backend."""

import re
import warnings

import torch

from tests.conformance import cases, exceptions, judge


def _call(function, args, kwargs):
    return function(*args, **kwargs)


def _raised(run, call):
    torch._dynamo.reset()
    try:
        run(call.function, call.args, call.kwargs)
    except Exception as error:
        return error
    return None


def judge_errors(name, dtype, samples):
    """Dynamo puts errors that it meets while tracing into types of its own."""
    missed_by_torch = []
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        # Afresh for each run, not copied: many samples are about tensors that share memory.
        for index, calls in enumerate(
            zip(*(cases.erring_calls(name) for _ in range(3)), strict=True)
        ):
            expected = _raised(_call, calls[0])
            if expected is None:
                continue
            ours = _raised(torch.compile(_call, backend="xla"), calls[1])
            if isinstance(ours, type(expected)):
                continue
            torchs = _raised(torch.compile(_call, backend="aot_eager"), calls[2])
            if type(ours) is not type(torchs):
                found = judge.first_line(ours) if ours else "no error"
                return judge.WRONG, f"sample {index}: {found}, not {judge.first_line(expected)}"
            if ours is None:
                missed_by_torch.append(index)
    if missed_by_torch:
        return judge.TORCH_FAILS, "torch's tracing lets some of the bad arguments through"
    return judge.LOWERED, ""


def judge_spoiled(name, dtype, samples):
    """Of the spoiled calls that eager refuses, one for each of its messages must be refused too."""
    if reason := exceptions.EAGER_CRASHES.get(name.partition(":")[2]):
        return judge.EXCLUDED, reason
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        refused = {}
        for call in cases.spoiled_calls(name, min(samples, 2)):
            try:
                trial = call.fresh()
                trial.function(*trial.args, **trial.kwargs)
            except Exception as error:
                refused.setdefault(re.sub(r"[\d-]+|'\w+'", "", str(error))[:40], (call, error))
        for call, expected in refused.values():
            if _raised(torch.compile(_call, backend="xla"), call.fresh()) is None:
                return judge.WRONG, f"no error, not {judge.first_line(expected)}"
    return (judge.LOWERED, "") if refused else (judge.EXCLUDED, "eager refuses nothing")
