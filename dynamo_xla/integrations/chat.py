"""A language model's side of generation: its prompts, its tokens' text, its logits processors."""

import functools
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

_REPLACEMENT = "\ufffd"
_DEFAULTS = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": None, "repetition_penalty": 1.0}
#: Lower temperatures would overflow, and mean the likeliest token anyway.
_GREEDY_BELOW = 1e-5
Processor = Callable[[Tensor, Tensor], Tensor]


class BadChat(ValueError):
    """Messages that the model's template refuses."""


class Generation:
    kind = "generate"

    def __init__(self, model: Any, tokenizer: Any) -> None:
        self.model, self.tokenizer = model, tokenizer
        ends = model.generation_config.eos_token_id
        self.end_tokens = frozenset([ends] if isinstance(ends, int) else ends or ())

    def chat_text(self, messages: Sequence[Mapping[str, str]]) -> str:
        import jinja2

        if not self.tokenizer.chat_template:
            raise BadChat("The model has no chat template. Use /v1/completions.")
        try:
            return self.tokenizer.apply_chat_template(
                messages, add_generation_prompt=True, tokenize=False
            )
        except jinja2.TemplateError as error:
            raise BadChat(f"The model's chat template refuses the messages: {error}") from None

    def tokens(self, text: str, *, is_chat: bool) -> list[int]:
        """A template has its own start token."""
        found = self.tokenizer(text, add_special_tokens=not is_chat)["input_ids"]
        start = self.model.generation_config.bos_token_id
        return found or ([] if start is None else [start])

    def text(self, tokens: Sequence[int]) -> str:
        return self.tokenizer.decode(
            tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )

    @functools.lru_cache(maxsize=1 << 16)  # noqa: B019  # it lives as long as the server
    def token_bytes(self, token: int) -> bytes:
        """A token may be part of a character."""
        decode = functools.partial(self.tokenizer.decode, clean_up_tokenization_spaces=False)
        text, name = decode([token]), self.tokenizer.convert_ids_to_tokens(token) or ""
        if byte := re.fullmatch("<0x([0-9A-F]{2})>", name):
            return bytes.fromhex(byte[1])
        if _REPLACEMENT in text and set(name) <= _byte_table().keys():
            return bytes(map(_byte_table().__getitem__, name))
        # Alone, a word's first piece may lose its space.
        return (" " * (name.startswith("\u2581") and not text.startswith(" ")) + text).encode()

    def processors(
        self, asked: Mapping[str, Any], lengths: tuple[int, int], own: Sequence[Processor]
    ) -> tuple[Processor | None, bool]:
        """Those that `generate` would use, and whether to sample after them.

        `lengths` are those of the prompt, and of the whole. What is not `asked` is the model's.
        """
        import transformers

        model, chosen = self.model, dict[str, Any]()
        for name, plain in _DEFAULTS.items():
            values = asked.get(name), getattr(model.generation_config, name, None), plain
            chosen[name] = next((value for value in values if value is not None), None)
        samples = chosen["temperature"] >= _GREEDY_BELOW
        config = model._prepare_generation_config(None)[0]
        chosen |= {"do_sample": samples, "max_length": lengths[1], "guidance_scale": None}
        vars(config).update(chosen, num_beams=1, temperature=float(chosen["temperature"]))
        model._prepare_special_tokens(config, device="cpu")
        extra = transformers.LogitsProcessorList(own)
        found = model._get_logits_processor(config, lengths[0], None, None, extra, "cpu")
        return found or None, samples

    def save(self, folder: Path) -> dict[str, Any]:
        for part in (self.model.config, self.tokenizer):
            part.save_pretrained(folder)
        self.model.generation_config.to_json_file(folder / "generation_config.json")
        return {}

    @classmethod
    def restore(cls, folder: Path, settings: Any, weights: Mapping[str, Tensor]) -> "Generation":
        """Steps are traced from transformers' own code, with the bundle's weights."""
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


@functools.cache
def _byte_table() -> dict[str, int]:
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    return {character: byte for byte, character in bytes_to_unicode().items()}
