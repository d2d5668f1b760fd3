"""Architectures built from their configs, with random weights, real widths and few layers."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

Inputs = dict[str, Any]


@dataclass(frozen=True)
class Architecture:
    kind: str
    build: Callable[[], nn.Module]
    inputs: Callable[[], Inputs]


def _transformers(model_class: str, **settings: Any) -> Callable[[], nn.Module]:
    def build() -> nn.Module:
        import transformers

        transformers.logging.set_verbosity_error()
        cls = getattr(transformers, model_class)
        config = cls.config_class(**settings)
        for part in (config, config.get_text_config()):
            part.use_cache = False
            # Where dropping a layer is left to chance, no two contenders do the same work.
            for name in ("layerdrop", "encoder_layerdrop", "decoder_layerdrop"):
                if hasattr(part, name):
                    setattr(part, name, 0.0)
        return cls(config)

    return build


def _diffusers(model_class: str, **settings: Any) -> Callable[[], nn.Module]:
    def build() -> nn.Module:
        import diffusers

        return getattr(diffusers, model_class)(**settings)

    return build


def _text(rows: int, length: int, decoded: int = 0) -> Callable[[], Inputs]:
    def inputs() -> Inputs:
        ids = torch.randint(10, 8000, (rows, length))
        decoder = {"decoder_input_ids": ids[:, :decoded].clone()} if decoded else {}
        return {"input_ids": ids, "attention_mask": torch.ones_like(ids), **decoder}

    return inputs


def _images(rows: int, side: int = 224) -> Callable[[], Inputs]:
    return lambda: {"pixel_values": torch.randn(rows, 3, side, side)}


def _decoder(model_class: str, width: int, inner: int, heads: int, **settings: Any) -> Any:
    sizes = {"hidden_size": width, "intermediate_size": inner, "num_attention_heads": heads}
    return _transformers(model_class, **sizes, num_hidden_layers=2, vocab_size=8192, **settings)


class GraphAttention(nn.Module):
    """Three layers that weigh each node's incoming edges by a softmax."""

    def __init__(self, width: int = 256, heads: int = 4) -> None:
        super().__init__()
        self.heads = heads
        self.messages = nn.ModuleList(nn.Linear(width, width) for _ in range(3))
        self.scores = nn.ModuleList(nn.Linear(width, 2 * heads) for _ in range(3))

    def forward(self, x: Tensor, source: Tensor, target: Tensor) -> tuple[Tensor]:
        for message, score in zip(self.messages, self.scores, strict=True):
            sent, received = score(x).chunk(2, -1)
            weights = nn.functional.leaky_relu(sent[source] + received[target]).exp()
            totals = torch.zeros_like(sent).index_add(0, target, weights)
            values = message(x)[source].unflatten(1, (self.heads, -1))
            values = (values * (weights / totals[target])[..., None]).flatten(1)
            x = x + nn.functional.elu(torch.zeros_like(x).index_add(0, target, values))
        return (x,)


def _graph() -> Inputs:
    source, target = torch.randint(4000, (2, 30000))
    return {"x": torch.randn(4000, 256), "source": source.clone(), "target": target.clone()}


def _image_and_text() -> Inputs:
    return _images(2)() | _text(4, 32)()


def _prompt_with_an_image() -> Inputs:
    inputs = _text(1, 96)() | _images(1)()
    inputs["input_ids"][:, 4:53] = 8191
    return inputs


_T = _transformers
_TWO = {"num_hidden_layers": 2}
_TWO_AND_TWO = {"encoder_layers": 2, "decoder_layers": 2}
_EXPERTS = {"num_key_value_heads": 4, "num_experts_per_tok": 2}
_SHALLOW = {"depths": [1, 1, 2, 1]}
_RESNET = {"model_type": "resnet", "depths": [1, 1, 1, 1], "out_features": ["stage4"]}
_LLAMA = {"model_type": "llama", "hidden_size": 768, "intermediate_size": 2048, **_TWO}

ZOO = {
    "BERT": Architecture("text encoder", _T("BertModel", **_TWO), _text(4, 128)),
    "DeBERTa-v2": Architecture(
        "text encoder",
        _decoder(
            "DebertaV2Model",
            768,
            3072,
            12,
            relative_attention=True,
            position_buckets=256,
            pos_att_type=["p2c", "c2p"],
        ),
        _text(2, 128),
    ),
    "ModernBERT": Architecture(
        "text encoder", _T("ModernBertModel", num_hidden_layers=3), _text(1, 384)
    ),
    "ALBERT": Architecture("text encoder", _decoder("AlbertModel", 768, 3072, 12), _text(8, 48)),
    "GPT-2": Architecture(
        "decoder", _T("GPT2LMHeadModel", n_layer=2, vocab_size=8192), _text(2, 128)
    ),
    "Llama": Architecture(
        "decoder",
        _decoder("LlamaForCausalLM", 1024, 2816, 16, num_key_value_heads=4),
        _text(1, 192),
    ),
    "Qwen3": Architecture(
        "decoder", _decoder("Qwen3ForCausalLM", 1024, 3072, 16, num_key_value_heads=8), _text(2, 64)
    ),
    "GPT-NeoX": Architecture(
        "decoder", _decoder("GPTNeoXForCausalLM", 768, 3072, 12), _text(1, 256)
    ),
    "T5": Architecture(
        "encoder-decoder", _T("T5Model", num_layers=2, num_decoder_layers=2), _text(4, 96, 32)
    ),
    "BART": Architecture(
        "encoder-decoder", _T("BartModel", **_TWO_AND_TWO, vocab_size=8192), _text(2, 64, 32)
    ),
    "Mixtral": Architecture(
        "mixture of experts",
        _decoder("MixtralForCausalLM", 512, 1792, 8, num_local_experts=8, **_EXPERTS),
        _text(2, 128),
    ),
    "Qwen3-MoE": Architecture(
        "mixture of experts",
        _decoder(
            "Qwen3MoeForCausalLM",
            768,
            2048,
            12,
            num_experts=16,
            moe_intermediate_size=384,
            **_EXPERTS,
        ),
        _text(2, 128),
    ),
    "Mamba": Architecture("state space", _T("MambaModel", **_TWO, vocab_size=8192), _text(2, 32)),
    "Mamba-2": Architecture(
        "state space",
        _T(
            "Mamba2Model",
            **_TWO,
            hidden_size=768,
            num_heads=24,
            n_groups=1,
            chunk_size=32,
            vocab_size=8192,
        ),
        _text(1, 64),
    ),
    "ResNet-18": Architecture(
        "plain convolutions",
        _T("ResNetModel", layer_type="basic", depths=[2] * 4, hidden_sizes=[64, 128, 256, 512]),
        _images(4),
    ),
    "BiT": Architecture("plain convolutions", _T("BitModel", **_SHALLOW), _images(2)),
    "RegNet-Y": Architecture("grouped convolutions", _T("RegNetModel", **_SHALLOW), _images(2)),
    "RegNet-X": Architecture(
        "grouped convolutions",
        _T(
            "RegNetModel",
            **_SHALLOW,
            layer_type="x",
            groups_width=16,
            hidden_sizes=[64, 128, 288, 672],
        ),
        _images(4),
    ),
    "MobileNetV2": Architecture("depthwise convolutions", _T("MobileNetV2Model"), _images(4)),
    "ConvNeXt": Architecture("depthwise convolutions", _T("ConvNextModel", **_SHALLOW), _images(2)),
    "Swin": Architecture("windowed attention", _T("SwinModel", depths=[2, 2, 2, 1]), _images(1)),
    "SwinV2": Architecture(
        "windowed attention", _T("Swinv2Model", depths=[2, 2, 1, 1]), _images(1)
    ),
    "DETR": Architecture(
        "detection",
        _T("DetrForObjectDetection", **_TWO_AND_TWO, backbone_config=_RESNET),
        _images(1, 320),
    ),
    "YOLOS": Architecture(
        "detection",
        _T(
            "YolosForObjectDetection",
            **_TWO,
            hidden_size=384,
            intermediate_size=1536,
            num_attention_heads=6,
        ),
        _images(1, 384),
    ),
    "SegFormer": Architecture(
        "segmentation",
        _T("SegformerForSemanticSegmentation", depths=[1] * 4, num_labels=150),
        _images(1, 384),
    ),
    "UPerNet": Architecture(
        "segmentation",
        _T(
            "UperNetForSemanticSegmentation",
            hidden_size=128,
            use_auxiliary_head=False,
            num_labels=21,
            backbone_config=_RESNET | {"out_features": [f"stage{n}" for n in range(1, 5)]},
        ),
        _images(2, 160),
    ),
    "wav2vec 2.0": Architecture(
        "audio",
        _T("Wav2Vec2Model", **_TWO, apply_spec_augment=False),
        lambda: {"input_values": torch.randn(1, 32000)},
    ),
    "Whisper": Architecture(
        "audio",
        _T("WhisperModel", **_TWO_AND_TWO, max_source_positions=500),
        lambda: {
            "input_features": torch.randn(1, 80, 1000),
            "decoder_input_ids": torch.arange(32)[None],
        },
    ),
    "U-Net": Architecture(
        "diffusion",
        _diffusers(
            "UNet2DModel",
            block_out_channels=(128, 256),
            layers_per_block=1,
            down_block_types=("DownBlock2D", "AttnDownBlock2D"),
            up_block_types=("AttnUpBlock2D", "UpBlock2D"),
        ),
        lambda: {"sample": torch.randn(1, 3, 32, 32), "timestep": torch.tensor([10])},
    ),
    "DiT": Architecture(
        "diffusion",
        _diffusers(
            "DiTTransformer2DModel", num_layers=2, num_attention_heads=12, attention_head_dim=64
        ),
        lambda: {
            "hidden_states": torch.randn(1, 4, 32, 32),
            "timestep": torch.tensor([10]),
            "class_labels": torch.tensor([3]),
        },
    ),
    "CLIP": Architecture(
        "vision and language",
        _T("CLIPModel", text_config=_TWO, vision_config=_TWO),
        _image_and_text,
    ),
    "LLaVA": Architecture(
        "vision and language",
        _T(
            "LlavaForConditionalGeneration",
            image_token_index=8191,
            text_config=_LLAMA | {"vocab_size": 8192, "num_attention_heads": 12},
            vision_config={"model_type": "clip_vision_model", "num_hidden_layers": 3},
        ),
        _prompt_with_an_image,
    ),
    "graph attention": Architecture("graph", GraphAttention, _graph),
}

_BY_HASH = sorted(ZOO, key=lambda name: hashlib.sha256(name.encode()).hexdigest())
#: Only the first half is ever profiled. The other says how unseen models fare.
HALVES = {"tuned": _BY_HASH[: len(ZOO) // 2], "untouched": _BY_HASH[len(ZOO) // 2 :]}


class _FirstOutput(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, **inputs: Any) -> Tensor:
        return self.model(**inputs)[0]


def make(name: str) -> tuple[nn.Module, Inputs]:
    torch.manual_seed(0)
    model, inputs = _FirstOutput(ZOO[name].build()), ZOO[name].inputs()
    # Without real statistics, values shrink from layer to layer until they are denormal and slow.
    if norms := [part for part in model.modules() if isinstance(part, nn.BatchNorm2d)]:
        for norm in norms:
            norm.momentum = 1.0
        with torch.no_grad():
            model.train()(**inputs)
        for norm in norms:
            norm.momentum = 0.1
    return model.eval(), inputs
