"""python -m tests.zoo [name ...]: the zoo's models with symbolic sizes, padded with NaN."""

import logging
import sys
import warnings

import torch
import torch._dynamo

from tests import padding_helpers, workers
from tests.helpers import assert_close

_BUCKETS = {0: [3], 1: [37], 2: [128], 3: [128]}
#: These models take images of one size only.
_FIXED_SIZE = ("CLIP", "LLaVA", "DiT", "Whisper")


def _smaller(name, key, x):
    """Two rows of a size that is no bucket, and the dimensions to make symbolic."""
    if name == "graph attention":
        return (x[:50].clone() if key == "x" else x[:150] % 50), [0]
    x = torch.cat([x, x])[:2]
    if key == "input_values":
        return x[:, :5000].clone(), [0, 1]
    if x.dim() == 2 and name != "LLaVA":
        return x[:, : 20 if key.startswith("decoder") else 33].clone(), [0, 1]
    if x.dim() == 4 and name not in _FIXED_SIZE:
        return x[..., :96, :112].clone(), [0, 2, 3]
    return x, [0]


def verdict(name):
    """What kept a size exact, forward or backward. Raises if the results are not eager's."""
    from bench.zoo_models import make

    model, inputs = make(name)
    inputs = {key: padding_helpers.symbolic(*_smaller(name, key, x)) for key, x in inputs.items()}
    weights = [weight for weight in model.parameters() if weight.requires_grad]

    def observe(function):
        output = function(**inputs)
        loss = (output * torch.linspace(-1, 2, output.numel()).view(output.shape)).sum()
        grads = torch.autograd.grad(loss, weights, materialize_grads=True)
        return output, torch.cat([grad.flatten() for grad in grads])

    with padding_helpers.poisoned() as sizes, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        actual = observe(torch.compile(model, backend="xla", options={"buckets": _BUCKETS}))
    for ours, eager in zip(actual, observe(model), strict=True):
        assert_close(ours, eager, rtol=1e-3, atol=1e-3 * float(eager.detach().abs().max()))
    return sorted({size.name for size in sizes if size.waste}), padding_helpers.static_reasons(
        sizes
    )


def _line(name):
    try:
        padded, static_reasons = verdict(name)
    except Exception as error:
        return f"wrong: {' '.join(str(error).split())[:600]}"
    return f"padded: {', '.join(padded)}" + "".join(
        f"\n  exact: {static_reason}" for static_reason in static_reasons
    )


def main():
    from bench.zoo_models import ZOO

    logging.disable(logging.ERROR)
    failed = 0
    for name, line in workers.in_forks(_line, sys.argv[1:] or [*ZOO], cases_per_worker=1):
        print(name, line or "wrong: the process crashed or hung", sep="  ", flush=True)
        failed += not (line or "").startswith("padded")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
