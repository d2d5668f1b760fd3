"""Where the conformance run and the fuzzer make their tensors. `--device` changes it."""

import torch

device = "cpu"


def random_state():
    on_card = [] if device == "cpu" else [torch.cuda.get_rng_state(device)]
    return torch.cat([torch.get_rng_state(), *on_card])


def use(name):
    """Tolerances are those of float32, so TF32 goes off."""
    global device
    device = name
    if name != "cpu":
        torch.backends.cudnn.allow_tf32 = False


def use_kernels_at_any_size():
    """Test inputs are so small that XLA would otherwise keep nearly every op."""
    from dynamo_xla.lowering.targets.cpu.kernels import target

    target.MIN_WORK = target.MIN_ELEMENTS = 1
