"""Whisper on /v1/audio/transcriptions, against eager `generate`."""

import io
import re

import numpy as np
import pytest
import soundfile
import torch
import transformers as hf

from dynamo_xla.integrations import audio
from tests import tiny_models
from tests.helpers import on_xla
from tests.serving_helpers import conforming, in_process, streamed_events

PATH, RATE = "/v1/audio/transcriptions", 16000


def noise(seconds, seed=0):
    generator, count = np.random.default_rng(seed), int(seconds * RATE)
    loudness = np.repeat(generator.random(count // 800 + 1) ** 4, 800)[:count]
    return (generator.uniform(-0.9, 0.9, count) * loudness).astype(np.float32)


def as_file(samples, rate=RATE, form="WAV", subtype="FLOAT"):
    soundfile.write(file := io.BytesIO(), samples, rate, subtype, format=form)
    return file.getvalue()


def in_eager(folder, samples, prompt=None, **settings):
    model = hf.WhisperForConditionalGeneration.from_pretrained(folder)
    processor = hf.WhisperProcessor.from_pretrained(folder)
    is_long = len(samples) > processor.feature_extractor.n_samples
    whole = {"truncation": False, "padding": "longest"} if is_long else {}
    features = processor(samples, sampling_rate=RATE, return_tensors="pt", **whole).input_features
    settings |= {"prompt_ids": torch.tensor(processor.get_prompt_ids(prompt))} if prompt else {}
    (tokens,) = model.generate(features, task="transcribe", **settings)
    words = tokens[tokens < model.config.eos_token_id].tolist()
    return processor.tokenizer.backend_tokenizer.decode(words).strip()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny_models.whisper(tmp_path_factory.mktemp("whisper"))


@pytest.fixture(scope="module")
def post(folder, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DYNAMO_XLA_CACHE_SIZE_MB", "0")
        with in_process(folder, "--slots=2") as client:
            yield lambda file, **fields: client.post(PATH, files={"file": file}, data=fields)


@pytest.mark.slow
@pytest.mark.parametrize("fields", [{}, {"language": "de"}, {"prompt": "hi"}], ids=str)
@pytest.mark.parametrize("seconds", [0.3, 1, 2.1, 5.7])
def test_the_text_is_eagers(post, folder, seconds, fields):
    samples = noise(seconds, seed=len(str(fields)))
    with on_xla(compiles=0):
        answer = conforming(
            "CreateTranscriptionResponseJson", post(as_file(samples), **fields).json()
        )
    assert answer["text"] == in_eager(folder, samples, **fields) != ""


@pytest.mark.slow
def test_every_form_of_the_answer(post, folder):
    file, text = as_file(noise(3)), in_eager(folder, noise(3))
    verbose = post(file, response_format="verbose_json").json()
    segments = conforming("CreateTranscriptionResponseVerboseJson", verbose)["segments"]
    assert (verbose["text"], verbose["duration"]) == (text, 3)
    times = [each[end] for each in segments for end in ("start", "end")]
    assert times[0] >= 0 and 2 < times[-1] <= 3
    assert post(file, response_format="text").text == f"{text}\n"
    for form, mark in (("srt", ","), ("vtt", r"\.")):
        cues = re.findall(
            rf"^00:00:0\d{mark}\d{{3}} --> ", post(file, response_format=form).text, re.M
        )
        assert len(cues) == len(segments)
    *deltas, done = streamed_events(post(file, stream="true").text)
    for event in (*deltas, done):
        conforming("CreateTranscriptionResponseStreamEvent", event)
    assert "".join(each["delta"] for each in deltas).strip() == done["text"].strip() == text


@pytest.mark.slow
def test_bad_requests_name_their_cause(post):
    file = as_file(noise(0.1))
    for cause, response in {
        "no readable WAV": post(b"not audio"),
        "is empty": post(as_file(noise(0))),
        "no language 'xx'": post(file, language="xx"),
        "timestamp_granularities": post(file, **{"timestamp_granularities[]": ["word", "segment"]}),
        "response_format": post(file, response_format="xml"),
    }.items():
        assert response.status_code == 400 and cause in response.text


@pytest.mark.parametrize(
    ("form", "subtype", "rate", "channels"),
    [
        *[("WAV", "PCM_16", 44100, 2), ("WAV", "PCM_U8", 8000, 1), ("FLAC", "PCM_24", 96000, 6)],
        *[("MP3", None, 22050, 1), ("OGG", "VORBIS", 11025, 2), ("OGG", "OPUS", 48000, 1)],
    ],
)
def test_any_format_and_rate_gives_the_same_sound(form, subtype, rate, channels):
    def tone(rate):
        return 0.5 * np.sin(np.arange(2 * rate) * (2 * np.pi * 440 / rate))

    found = audio.decoded(as_file(np.stack([tone(rate)] * channels, 1), rate, form, subtype), RATE)
    assert abs(len(found) - 2 * RATE) <= 1
    assert np.std(found[: 2 * RATE - 1] - tone(RATE)[:-1]) < 0.03


def test_audio_past_the_limits_is_refused(monkeypatch):
    monkeypatch.setattr(audio, "MAX_SECONDS", 2)
    with pytest.raises(audio.BadAudio, match="longer than 2 s"):
        audio.decoded(as_file(np.zeros(3 * RATE), form="FLAC", subtype=None), RATE)
    with pytest.raises(audio.BadAudio, match="is 1 Hz"):
        audio.decoded(as_file(np.zeros(2), rate=1), RATE)
    with pytest.raises(audio.BadAudio, match="NaN"):
        audio.decoded(as_file(np.full(9, np.nan)), RATE)
