"""Whisper's side of transcription, as transformers' `generate` does it.

Audio is read in windows of 30 s. With timestamps, a window starts where the last whole segment of
the one before has ended.
"""

import copy
import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from dynamo_xla.integrations.chat import Generation, Processor

#: A timestamp token counts this many frames of features.
_FRAMES_PER_STAMP = 2


class Segment(NamedTuple):
    #: In frames from the window's start.
    start: int
    end: int
    tokens: Sequence[int]


class Transcription:
    kind = "transcribe"

    def __init__(self, model: Any, processor: Any) -> None:
        self.model, self._processor, self._extractor = model, processor, processor.feature_extractor
        self.text, self._config = Generation(model, processor.tokenizer), model.generation_config
        self.rate: int = self._extractor.sampling_rate
        self.window_frames: int = self._extractor.nb_max_frames
        self.seconds_per_frame: float = self._extractor.hop_length / self.rate
        #: The token of each language, by its code. Empty for a model that knows only English.
        tokens = getattr(self._config, "lang_to_id", None) or {}
        self.languages: dict[str, int] = {name.strip("<|>"): x for name, x in tokens.items()}
        self._first_stamp: int = self._config.no_timestamps_token_id + 1

    def features(self, samples: np.ndarray) -> Tensor:
        """[mel bin, frame]. Short audio is filled up to a window with silence."""
        is_long = len(samples) > self._extractor.n_samples
        whole = {"truncation": False, "padding": "longest"} if is_long else {}
        found = self._extractor(samples, sampling_rate=self.rate, return_tensors="pt", **whole)
        return found.input_features[0].to(self.model.dtype)

    def window(self, features: Tensor, start: int) -> Tensor:
        part = features[:, start : start + self.window_frames]
        return torch.nn.functional.pad(part, (0, self.window_frames - part.shape[1]))

    def prompt(self, text: str, most: int) -> list[int]:
        """The tokens up to the start of the transcript, after at most `most` of an earlier text."""
        tokenizer, start = self.text.tokenizer, [self._config.decoder_start_token_id]
        if not text.strip():
            return start
        own = tokenizer.encode(
            f" {text.strip()}", add_special_tokens=False, split_special_tokens=True
        )
        words = [token for token in own if token < self._config.eos_token_id]
        return [self._config.prev_sot_token_id, *words[-most:], *start]

    def opening(self, language: int | None, *, timestamps: bool) -> list[Sequence[int]]:
        """What each of the first tokens after the prompt is chosen among."""
        choices: list[Sequence[int]] = []
        if self.languages:
            own = [*self.languages.values()] if language is None else [language]
            choices += own, [self._config.task_to_id["transcribe"]]
        return choices if timestamps else [*choices, [self._config.no_timestamps_token_id]]

    def processor(
        self, length: int, opening: Sequence[Sequence[int]], *, timestamps: bool, temperature: float
    ) -> Processor:
        """The logits processor for a prompt of that length."""
        import transformers as hf

        config, begin = self._config, length + len(opening)
        rules = hf.LogitsProcessorList()
        if config.begin_suppress_tokens:
            rules.append(
                hf.SuppressTokensAtBeginLogitsProcessor(config.begin_suppress_tokens, begin)
            )
        if config.suppress_tokens:
            rules.append(hf.SuppressTokensLogitsProcessor(config.suppress_tokens))
        if timestamps:
            rules.append(hf.WhisperTimeStampLogitsProcessor(copy.copy(config), begin))

        def process(tokens: Tensor, logits: Tensor) -> Tensor:
            if tokens.shape[1] >= begin:
                return rules(tokens, logits) / (temperature or 1)
            among = torch.tensor(opening[tokens.shape[1] - length])
            best = among[logits[0, among].argmax()]
            return logits.masked_fill(torch.arange(logits.shape[1]) != best, -torch.inf)

        return process

    def no_speech_probability(self, logits: Tensor) -> float:
        """From the logits after the prompt."""
        return float(logits.softmax(-1)[..., self._config.no_timestamps_token_id - 1])

    def words(self, tokens: Sequence[int]) -> str:
        return self.text.vocabulary.text([x for x in tokens if x < self._config.eos_token_id])

    def segments(self, tokens: Sequence[int], frames: int) -> tuple[list[Segment], int]:
        """A window's whole segments, and the frames that they use up of its `frames`."""
        is_stamp = [token >= self._first_stamp for token in tokens]
        times = [(token - self._first_stamp) * _FRAMES_PER_STAMP for token in tokens]
        cuts = [at for at in range(1, len(tokens)) if is_stamp[at - 1] and is_stamp[at]]
        if not cuts:
            last = max(itertools.compress(times, is_stamp), default=0)
            return [Segment(0, last or frames, tokens)], frames
        ends_in_silence = is_stamp[-2:] == [False, True]
        edges = itertools.pairwise([0, *cuts, *[len(tokens)] * ends_in_silence])
        found = [Segment(max(times[a], 0), times[b - 1], tokens[a:b]) for a, b in edges]
        # A window that gets nowhere would be read again for ever.
        return found, frames if ends_in_silence else found[-1].end or frames

    def save(self, folder: Path) -> dict[str, Any]:
        self._processor.save_pretrained(folder)
        return self.text.save(folder)

    @classmethod
    def restore(cls, folder: Path, settings: Any, weights: Mapping[str, Tensor]) -> "Transcription":
        model = Generation.restore(folder, settings, weights).model
        return cls(model, load_processor(str(folder)))


def load_processor(source: str) -> Any:
    import transformers

    return transformers.WhisperProcessor.from_pretrained(source)
