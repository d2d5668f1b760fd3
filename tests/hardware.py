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
