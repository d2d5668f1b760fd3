"""The models that are measured, with pretrained weights in float32."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
RESNET = "microsoft/resnet-50"

Workload = tuple[nn.Module, tuple[Tensor, ...]]


class FirstOutput(nn.Module):
    """Tensors in, one tensor out, which every peer can take."""

    def __init__(self, model: nn.Module, **fixed: Any) -> None:
        super().__init__()
        self.model, self.fixed = model, fixed

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        masks = {} if mask is None else {"attention_mask": mask}
        return self.model(x, **masks, **self.fixed)[0]


def pretrained(kind: str, name: str, **settings: Any) -> Any:
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return getattr(transformers, kind).from_pretrained(name, dtype=torch.float32, **settings).eval()


def tokens(rows: int, length: int) -> Tensor:
    return torch.randint(1000, 20000, (rows, length), generator=torch.Generator().manual_seed(0))


def noise(*shape: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def _encoder(rows: int, length: int) -> Workload:
    ids = tokens(rows, length)
    return FirstOutput(pretrained("AutoModel", MINILM)), (ids, torch.ones_like(ids))


def _decoder(name: str, length: int) -> Workload:
    return FirstOutput(pretrained("AutoModelForCausalLM", name), use_cache=False), (
        tokens(1, length),
    )


def _classifier(name: str, rows: int) -> Workload:
    return FirstOutput(pretrained("AutoModelForImageClassification", name)), (
        noise(rows, 3, 224, 224),
    )


def _whisper_encoder() -> Workload:
    return FirstOutput(pretrained("AutoModel", "openai/whisper-tiny").encoder), (
        noise(1, 80, 3000),
    )


INFERENCE: dict[str, Callable[[], Workload]] = {
    "MiniLM 1x16": lambda: _encoder(1, 16),
    "MiniLM 8x128": lambda: _encoder(8, 128),
    "ResNet-50 1": lambda: _classifier(RESNET, 1),
    "distilgpt2 1x128": lambda: _decoder("distilbert/distilgpt2", 128),
    "SmolLM2 1 token": lambda: _decoder(SMOLLM, 1),
    "ViT-base 1": lambda: _classifier("google/vit-base-patch16-224", 1),
    "Whisper-tiny encoder": _whisper_encoder,
    "ResNet-50 8": lambda: _classifier(RESNET, 8),
}
#: These also have their first call and their memory measured.
CORE = list(INFERENCE)[:5]
