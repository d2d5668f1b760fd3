"""OpenAI's `/v1/audio/transcriptions`."""

import asyncio
import contextlib
import html
import zlib
from collections.abc import AsyncGenerator
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, Any, ClassVar, Literal

import pydantic
from pydantic import Field
from starlette.responses import PlainTextResponse, Response
from torch import Tensor

from dynamo_xla.integrations import audio
from dynamo_xla.integrations.whisper import Transcription
from dynamo_xla.serving.generate.detokenizer import Detokenizer
from dynamo_xla.serving.generate.model_runner import ModelRunner
from dynamo_xla.serving.generate.sampling import Sampler
from dynamo_xla.serving.generate.scheduler import Scheduler
from dynamo_xla.serving.http import bodies
from dynamo_xla.serving.http.choices import Choices
from dynamo_xla.serving.http.events import EventStream
from dynamo_xla.serving.settings import RequestError, Settings, shown

_MAX_PROMPT_LENGTH = 1 << 16
_GREEDY_BELOW = 1e-5


class TranscriptionRequest(bodies.Message):
    is_form: ClassVar = True
    unsupported: ClassVar = {
        "timestamp_granularities[]": ("segment",),
        "chunking_strategy": ("auto",),
        **dict.fromkeys(
            ("include[]", "known_speaker_names[]", "to_language", "top_p", "top_k"), ()
        ),
    }
    model_config = pydantic.ConfigDict(strict=False)  # a form holds only texts

    file: Annotated[bytes, Field(strict=True)]
    language: str | None = None
    prompt: Annotated[str, Field(max_length=_MAX_PROMPT_LENGTH)] = ""
    response_format: Literal["json", "text", "verbose_json", "srt", "vtt"] = "json"
    temperature: Annotated[float, Field(ge=0, le=2)] = 0
    seed: Annotated[int, Field(ge=0, lt=1 << 63)] | None = None
    stream: bool = False


class Transcriptions:
    def __init__(
        self, task: Transcription, runner: ModelRunner, scheduler: Scheduler, settings: Settings
    ) -> None:
        self._task, self._runner, self._scheduler, self._settings = (
            task,
            runner,
            scheduler,
            settings,
        )
        # Decoded audio is far larger than its file, so only so much exists at a time.
        self._room, self._decoder = (
            asyncio.Semaphore(2 * runner.slots),
            ThreadPoolExecutor(1, "audio"),
        )

    def routes(self) -> bodies.Routes:
        return {"transcriptions": (TranscriptionRequest, self.answer)}

    async def answer(self, request: TranscriptionRequest) -> Response:
        if request.stream and request.response_format not in ("json", "text"):
            raise RequestError('"stream" goes with the formats json and text.', param="stream")
        run = _Run(self._task, request, self._runner.context)
        segments = self._segments(run)
        await anext(segments)  # bad audio is refused before a stream starts
        if request.stream:
            return EventStream(_events(segments))
        async with contextlib.aclosing(segments):
            return _formatted([each async for each in segments], run)

    async def _segments(self, run: "_Run") -> AsyncGenerator[Any, None]:
        async with self._room:
            await asyncio.wrap_future(self._decoder.submit(run.read_audio))
            yield None
            if run.language is None and len(run.prompt) > 1:  # the prompt must not sway this
                await self._window(run, run.prompt[-1:], 1)
            while run.seek < run.frames:
                tokens, logprobs = await self._window(
                    run, run.prompt, self._runner.context - len(run.prompt)
                )
                for segment in run.advance(tokens, logprobs):
                    yield segment

    async def _window(
        self, run: "_Run", prompt: list[int], most: int
    ) -> tuple[list[int], list[Any]]:
        """The tokens of the window at `run.seek`, after the opening ones, and their logprobs."""
        task, request = self._task, run.request
        opening = task.opening(run.language, timestamps=run.timestamps)
        temperature = request.temperature * (request.temperature >= _GREEDY_BELOW)
        rules = task.processor(
            len(prompt), opening, timestamps=run.timestamps, temperature=temperature
        )

        def process(tokens: Tensor, logits: Tensor) -> Tensor:
            if tokens.shape[1] == len(prompt):
                run.no_speech = task.no_speech_probability(logits)
            return rules(tokens, logits)

        choices = Choices(self._scheduler, self._settings.timeout, is_streamed=False)
        sequence = choices.add(
            tokens=[*prompt],
            source=task.window(run.features, run.seek),
            max_tokens=most,
            end_tokens=task.text.end_tokens,
            sampler=Sampler(process, temperature > 0, request.seed),
            detokenizer=Detokenizer(task.text.vocabulary, (), ()),
            top_logprobs=0 if request.response_format == "verbose_json" else None,
        )
        (outputs,) = await choices.whole()
        new = sequence.tokens[len(prompt) :]
        run.language = new[0] if task.languages else None
        logprobs = [each.logprob for output in outputs[len(opening) :] for each in output.logprobs]
        return [
            token for token in new[len(opening) :] if token not in task.text.end_tokens
        ], logprobs


class _Run:
    """How far one request has got through its audio."""

    features: Tensor

    def __init__(self, task: Transcription, request: TranscriptionRequest, context: int) -> None:
        self.task, self.request = task, request
        if request.language and request.language not in (task.languages or ["en"]):
            message = (
                f'The model knows no language {shown(request.language)}. Give a code, as in "en".'
            )
            raise RequestError(message, param="language")
        self.language: int | None = task.languages.get(request.language or "")
        self.prompt = task.prompt(request.prompt, context // 2 - 1)
        self.timestamps = request.response_format not in ("json", "text")
        self.seek = self.frames = self._count = 0
        self.duration = self.no_speech = 0.0

    def read_audio(self) -> None:
        try:
            samples = audio.decoded(self.request.file, self.task.rate)
        except audio.BadAudio as error:
            raise RequestError(str(error), param="file") from None
        self.features, self.duration = self.task.features(samples), len(samples) / self.task.rate
        self.frames = self.features.shape[1]
        self.timestamps |= self.frames > self.task.window_frames

    def advance(self, tokens: list[int], logprobs: list[float]) -> list[dict[str, Any]]:
        """Move past one window's tokens, and return its segments in OpenAI's form."""
        task, seek = self.task, self.seek
        segments, used = task.segments(tokens, min(self.frames - seek, task.window_frames))
        text, first = task.words(tokens).encode(), self._count
        self.seek, self._count = seek + used, first + len(segments)

        def seconds(frames: int) -> float:
            return round(min((seek + frames) * task.seconds_per_frame, self.duration), 3)

        return [
            {
                **{"id": number, "seek": seek, "start": seconds(start), "end": seconds(end)},
                **{"text": task.words(own), "tokens": own, "temperature": self.request.temperature},
                "avg_logprob": sum(logprobs) / (len(logprobs) or 1),
                "compression_ratio": len(text) / len(zlib.compress(text)),
                "no_speech_prob": self.no_speech,
            }
            for number, (start, end, own) in enumerate(segments, first)
        ]


async def _events(segments: AsyncGenerator[Any, None]) -> AsyncGenerator[Any, None]:
    text = ""
    async with contextlib.aclosing(segments):
        async for segment in segments:
            delta = segment["text"] if text else segment["text"].lstrip()
            text += delta
            yield {"type": "transcript.text.delta", "delta": delta}
    yield {"type": "transcript.text.done", "text": text}


def _formatted(segments: list[dict[str, Any]], run: _Run) -> Response:
    text = run.task.words([token for each in segments for token in each["tokens"]]).strip()
    form = run.request.response_format
    if form in ("srt", "vtt"):
        return PlainTextResponse(_subtitles(segments, form))
    if form == "text":
        return PlainTextResponse(f"{text}\n")
    answer: dict[str, Any] = {"text": text, "usage": {"type": "duration", "seconds": run.duration}}
    if form == "verbose_json":
        language = next(
            (k for k, token in run.task.languages.items() if token == run.language), "en"
        )
        answer |= {"language": language, "duration": run.duration, "segments": segments}
    return bodies.json_response(answer)


def _subtitles(segments: list[dict[str, Any]], form: str) -> str:
    def clock(seconds: float) -> str:
        minutes, rest = divmod(seconds, 60)
        text = f"{minutes // 60:02.0f}:{minutes % 60:02.0f}:{rest:06.3f}"
        return text.replace(".", ",") if form == "srt" else text

    def cue(number: int, segment: dict[str, Any]) -> str:
        words = " ".join(segment["text"].replace("-->", "->").split())  # it must not end the cue
        words = html.escape(words, quote=False) if form == "vtt" else words
        return f"{number}\n{clock(segment['start'])} --> {clock(segment['end'])}\n{words}\n\n"

    cues = "".join(cue(*each) for each in enumerate(segments, 1))
    return f"WEBVTT\n\n{cues}" if form == "vtt" else cues
