"""Inference and training steps on a GPU, in bfloat16, beside eager and both of Inductor's modes.

Models are built from their configs, with random weights. Texts are padded and masked, and
training has its usual dropout. A timed loop waits for the GPU only at its end.
"""

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
import transformers as hf
from torch import Tensor, nn

import dynamo_xla
from bench import timing
from bench.processes import isolated
from dynamo_xla.integrations.huggingface import without_cache

_MODES = {"inductor": None, "reduce-overhead": "reduce-overhead"}
CONTENDERS = "eager", *_MODES, "xla"
_COMPARED = "inductor", "xla"
_CACHED_TOKENS, _LOOP = 512, 10


def _bert() -> Any:
    return hf.BertModel(hf.BertConfig())


def _resnet() -> Any:
    return hf.ResNetModel(hf.ResNetConfig())


def _llama() -> Any:
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16}
    rest = {"num_key_value_heads": 8, "vocab_size": 128256, "tie_word_embeddings": True}
    return hf.LlamaForCausalLM(hf.LlamaConfig(**sizes, **rest))


def _gpt2() -> Any:
    return hf.GPT2LMHeadModel(hf.GPT2Config())


#: The model, the shape of its tokens or images, and what is timed. The most important come first.
WORKLOADS: dict[str, tuple[Callable[[], Any], tuple[int, ...], str]] = {
    "BERT-base 64x128": (_bert, (64, 128), "inference"),
    "GPT-2 124M step, 8x1024": (_gpt2, (8, 1024), "training"),
    "Llama 1B, decoding": (_llama, (1, 1), "decoding"),
    "ResNet-50 64": (_resnet, (64, 3, 224, 224), "inference"),
    "BERT-base 1x128": (_bert, (1, 128), "inference"),
    "BERT-base step, 32x128": (_bert, (32, 128), "training"),
    "Llama 1B, prefill of 1024": (_llama, (1, 1024), "inference"),
    "ViT-base 64": (lambda: hf.ViTModel(hf.ViTConfig()), (64, 3, 224, 224), "inference"),
    "ResNet-50 step, 64": (_resnet, (64, 3, 224, 224), "training"),
}


def run(device: str = "cuda") -> dict[str, Any]:
    results = {
        name: isolated(measure, name, device)
        | {"peak MB": {each: isolated(peak_memory, name, device, each) for each in _COMPARED}}
        for name in WORKLOADS
    }
    return {"card": torch.cuda.get_device_name(device), "workloads": results}


def _masks(x: Tensor) -> dict[str, Tensor]:
    """For tokens: rows of a half to all but one of the length."""
    if x.dim() != 2:
        return {}
    lengths = torch.linspace(x.shape[1] - 1, x.shape[1] // 2, len(x), device=x.device)
    return {"attention_mask": (torch.arange(x.shape[1], device=x.device) < lengths[:, None]).long()}


def _made(name: str, device: str) -> tuple[nn.Module, Tensor]:
    torch.manual_seed(0)
    make, shape, _ = WORKLOADS[name]
    with torch.device(device):
        x = torch.randint(1000, shape) if len(shape) == 2 else torch.randn(shape).bfloat16()
        return make().bfloat16(), x


def _compiled(function: Any, contender: str) -> Any:
    if contender in _MODES:
        return torch.compile(function, mode=_MODES[contender])
    return dynamo_xla.compile(function, full_graph=True) if contender == "xla" else function


def _inference(model: Any, x: Tensor, contender: str) -> timing.Call:
    without_cache(model.eval())
    compiled = _compiled(lambda x, masks: model(x, **masks)[0], contender)
    return torch.no_grad()(functools.partial(compiled, x, _masks(x)))


@torch.no_grad()
def _decoding(model: Any, x: Tensor, contender: str) -> timing.Call:
    """One token after 512, always at the same place of a static cache."""
    cache = hf.StaticCache(model.config, 2 * _CACHED_TOKENS)
    model.eval()(x.expand(1, _CACHED_TOKENS), past_key_values=cache)

    def decode(x: Tensor) -> Tensor:
        logits = model(x, past_key_values=cache).logits
        for layer in cache.layers:
            layer.cumulative_length.sub_(1)
        return logits

    return torch.no_grad()(functools.partial(_compiled(decode, contender), x))


def _training(model: Any, x: Tensor, contender: str) -> timing.Call:
    without_cache(model.train())
    optimizer, masks = torch.optim.AdamW(model.parameters(), 1e-5, fused=True), _masks(x)

    def loss_of(x: Tensor) -> Tensor:
        return (model(x, **masks)[0].float() - 1).square().mean()

    forward = _compiled(loss_of, contender) if contender in _MODES else loss_of

    def step(x: Tensor) -> Tensor:
        optimizer.zero_grad()
        loss = forward(x)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return functools.partial(_compiled(step, "xla") if contender == "xla" else step, x)


def _call(name: str, model: nn.Module, x: Tensor, contender: str) -> Callable[..., Tensor]:
    """A loop of calls, which ends when the GPU has."""
    kinds = {"inference": _inference, "decoding": _decoding, "training": _training}
    start = kinds[WORKLOADS[name][2]](model, x, contender)

    def loop(count: int = _LOOP) -> Tensor:
        for _ in range(count):
            torch.compiler.cudagraph_mark_step_begin()
            result = start()
        torch.get_device_module(x.device).synchronize()
        return result

    return loop


def measure(name: str, device: str, when_ready: Callable[[], Any] = lambda: None) -> dict[str, Any]:
    """Times are for one call. `when_ready` is called between compiling and timing."""
    model, x = _made(name, device)
    loops = {each: _call(name, copy.deepcopy(model), x, each) for each in CONTENDERS}
    firsts = {each: loop(1).float().clone() for each, loop in loops.items()}
    for contender, loop in loops.items():
        timing.require_same(contender, firsts[contender], firsts["eager"], 0.1)
        loop(2)  # CUDA graphs are recorded at the second
    when_ready()
    times = timing.interleaved(loops, 5)
    for own in times.values():
        own |= {key: value / _LOOP for key, value in own.items() if key != "cv"}
    return {"times": times}


def peak_memory(name: str, device: str, contender: str) -> float:
    """Of the card, weights included. Neither torch's pool nor XLA's gives memory back."""
    free = torch.cuda.mem_get_info(device)[0]
    _call(name, *_made(name, device), contender)(3)
    return (free - torch.cuda.mem_get_info(device)[0]) / 2**20
