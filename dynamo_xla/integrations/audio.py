"""Decoding WAV, FLAC, MP3 and Ogg into mono samples at a model's rate."""

import io

import numpy as np
import soundfile
import soxr

MAX_SECONDS, MAX_SAMPLES, MIN_RATE = 3600, 1 << 29, 1000
_BLOCK_SAMPLES = 1 << 18


class BadAudio(ValueError):
    """The message says what is wrong with the file."""


def decoded(data: bytes, rate: int) -> np.ndarray:
    """It reads in blocks and counts as it goes, since a header may say anything."""
    try:
        with soundfile.SoundFile(io.BytesIO(data)) as file:
            if file.samplerate < MIN_RATE:
                raise BadAudio(
                    f"The sample rate is {file.samplerate} Hz. It must be {MIN_RATE} or more."
                )
            most = min(MAX_SECONDS * file.samplerate, MAX_SAMPLES // file.channels)
            resampler, parts, frames = soxr.ResampleStream(file.samplerate, rate, 1), [], 0
            while len(
                block := file.read(_BLOCK_SAMPLES // file.channels, "float32", always_2d=True)
            ):
                if (frames := frames + len(block)) > most:
                    seconds = most // file.samplerate
                    raise BadAudio(f"The audio is longer than {seconds:,} s. Send it in parts.")
                parts.append(resampler.resample_chunk(block.mean(1)))
            samples = np.concatenate(
                [*parts, resampler.resample_chunk(np.zeros(0, np.float32), True)]
            )
    except soundfile.LibsndfileError as error:
        raise BadAudio(
            f"The file is no readable WAV, FLAC, MP3 or Ogg: {error.error_string}"
        ) from None
    if not (len(samples) and np.isfinite(samples).all()):
        raise BadAudio("The audio is empty, or holds NaN or infinity.")
    return samples
