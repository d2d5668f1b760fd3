"""A language model's side of generation: its prompts, end tokens and logits processors."""

import functools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import Tensor

from dynamo_xla.compat.transformers import logits_processors

if TYPE_CHECKING:
    from dynamo_xla.integrations.chat_template import ChatTemplate
    from dynamo_xla.integrations.tool_use import ToolUse

_DEFAULTS = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": None, "repetition_penalty": 1.0}
#: Lower temperatures would overflow, and mean the likeliest token anyway.
_GREEDY_BELOW = 1e-5
Processor = Callable[[Tensor, Tensor], Tensor]


class Generation:
    kind = "generate"

    def __init__(self, model: Any, tokenizer: Any) -> None:
        from dynamo_xla.integrations.vocabulary import Vocabulary  # it needs the `hf` extra

        self.model, self.tokenizer, self.vocabulary = model, tokenizer, Vocabulary(tokenizer)
        config = model.generation_config
        # A chat fine-tune often ends its turns with a token that only its tokenizer names.
        self.end_tokens = frozenset(_listed(config.eos_token_id) + _listed(tokenizer.eos_token_id))
        self.stop_strings: list[str] = _listed(config.stop_strings)
        #: What an encoder-decoder's answers start from.
        self.start_token: int | None = None
        if model.config.is_encoder_decoder:
            self.start_token = [*_listed(config.decoder_start_token_id), config.bos_token_id][0]

    @functools.cached_property
    def template(self) -> "ChatTemplate":
        from dynamo_xla.integrations.chat_template import ChatTemplate

        return ChatTemplate(self.tokenizer)

    @functools.cached_property
    def tool_use(self) -> "ToolUse":
        from dynamo_xla.integrations.tool_use import ToolUse

        return ToolUse(self.tokenizer, self.model.config, self.vocabulary)

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        """A raw prompt's tokens. An empty prompt becomes the start token."""
        found = self.tokenizer.encode(text, add_special_tokens=add_special_tokens)
        return found or _listed(self.model.generation_config.bos_token_id)

    def framed(self, tokens: list[int]) -> list[int]:
        """`tokens` between the special tokens that the tokenizer adds to a text."""
        found = self.tokenizer("a", return_special_tokens_mask=True)
        own = [at for at, is_added in enumerate(found["special_tokens_mask"]) if not is_added]
        return [*found["input_ids"][: own[0]], *tokens, *found["input_ids"][own[-1] + 1 :]]

    def processors(
        self, request: Mapping[str, Any], lengths: tuple[int, int], own: Sequence[Processor]
    ) -> tuple[Processor | None, bool]:
        """The logits processors that `generate` would use, and whether to sample after them.

        `lengths` are those of the prompt and of the whole. The model fills gaps in `request`.
        """
        defaults, chosen = self.model.generation_config, dict[str, Any]()
        for name, plain in _DEFAULTS.items():
            values = request.get(name), getattr(defaults, name, None), plain
            chosen[name] = next((value for value in values if value is not None), None)
        if defaults.do_sample is False and request.get("temperature") is None:
            chosen["temperature"] = 0
        samples = chosen["temperature"] >= _GREEDY_BELOW
        chosen |= {"do_sample": samples, "max_length": lengths[1], "guidance_scale": None}
        chosen |= {"num_beams": 1, "temperature": float(chosen["temperature"])}
        return logits_processors(self.model, chosen, lengths[0], own) or None, samples

    def save(self, folder: Path) -> dict[str, Any]:
        for part in (self.model.config, self.tokenizer):
            part.save_pretrained(folder)
        self.model.generation_config.to_json_file(folder / "generation_config.json")
        return {}

    @classmethod
    def restore(cls, folder: Path, settings: Any, weights: Mapping[str, Tensor]) -> "Generation":
        """Rebuild a bundle's model from transformers' own class, whose code the server traces."""
        import transformers

        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        defaults = transformers.GenerationConfig.from_pretrained(folder)
        model, report = getattr(transformers, config.architectures[0]).from_pretrained(
            None, config=config, state_dict=dict(weights), output_loading_info=True
        )
        if report["missing_keys"]:
            raise ValueError(f"This transformers needs {min(report['missing_keys'])} as well.")
        model.generation_config = defaults
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        return cls(model.eval(), tokenizer)


def _listed(value: Any) -> list[Any]:
    return [] if value is None else [*value] if isinstance(value, list | tuple) else [value]
