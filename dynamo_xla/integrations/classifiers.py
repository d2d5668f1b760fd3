"""Models that give a text, a pair of texts or an image a score for each label."""

import contextlib
import io
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from dynamo_xla.integrations import huggingface

OUTPUT = "logits"
MAX_PIXELS, MAX_PIXELS_PER_REQUEST = 64_000_000, 800_000_000
#: Resizing the shorter side would make a thin strip huge.
_MAX_ASPECT = 200
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF")


class BadItem(ValueError):
    """A text or an image that the model cannot take."""


class Classification:
    kind = "classify"

    def __init__(self, config: Any, processor: Any, limit: int | None) -> None:
        """`processor` is a tokenizer, whose texts are cut to `limit`, or an image processor."""
        self._config, self._processor, self._limit = config, processor, limit
        self.labels = [config.id2label[index] for index in range(config.num_labels)]
        self.takes_images = limit is None

    def scores(self, logits: Tensor) -> Tensor:
        """Turn logits into scores, as transformers' pipelines do."""
        problem = getattr(self._config, "problem_type", None)
        if problem == "regression":
            return logits
        is_apart = problem == "multi_label_classification" or len(self.labels) == 1
        return logits.sigmoid() if is_apart else logits.softmax(-1)

    def prepare(self, items: Sequence[Any], truncate: bool = True) -> list[dict[str, Tensor]]:
        return [self._image(x) if self.takes_images else self._text(x, truncate) for x in items]

    def _text(self, item: str | tuple[str, str], truncate: bool) -> dict[str, Tensor]:
        tokenizer, limit = self._processor, self._limit or 0
        texts = [item] if isinstance(item, str) else [*item]
        texts = [huggingface.clipped(text, tokenizer, limit) for text in texts]
        cut = {"truncation": True, "max_length": limit} if truncate else {"truncation": False}
        (row,) = huggingface.unpadded(self._tokenized(texts, cut))
        if not 0 < (count := len(row["input_ids"])) <= limit:
            raise BadItem(f"A text has {count} tokens, but the model takes from 1 to {limit}.")
        return row

    def _tokenized(self, texts: list[str], truncation: dict[str, Any]) -> Any:
        return self._processor(*([text] for text in texts), return_tensors="pt", **truncation)

    def _image(self, content: bytes) -> dict[str, Tensor]:
        from PIL import ImageOps

        with _opened(content) as image:
            upright = ImageOps.exif_transpose(image).convert("RGB")
        return {name: x[0] for name, x in self._processor(upright, return_tensors="pt").items()}

    def save(self, folder: Path) -> dict[str, Any]:
        self._config.save_pretrained(folder)
        self._processor.save_pretrained(folder)
        return {"limit": self._limit}

    @classmethod
    def restore(cls, folder: Path, settings: Any, weights: Any) -> "Classification":
        import transformers

        limit, trust = settings["limit"], {"trust_remote_code": False}
        load = transformers.AutoTokenizer.from_pretrained if limit else image_processor
        config = transformers.PreTrainedConfig.from_json_file(folder / "config.json")
        return cls(config, load(str(folder), **trust), limit)


@contextlib.contextmanager
def _opened(content: bytes) -> Iterator[Any]:
    """The image with only its header read. Errors in decoding it become `BadItem`."""
    from PIL import Image

    try:
        image = Image.open(io.BytesIO(content), formats=_FORMATS)
        width, height = image.size
        if width * height > MAX_PIXELS or max(image.size) > _MAX_ASPECT * min(image.size):
            raise ValueError(
                f"at {width} by {height} it is past {MAX_PIXELS:,} pixels, or more than "
                f"{_MAX_ASPECT} times as long as wide"
            )
        yield image
    except Image.UnidentifiedImageError:
        raise BadItem(f"An image is not one of: {', '.join(_FORMATS)}.") from None
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise BadItem(f"An image cannot be read: {error}.") from None


def limit_pixels(contents: Sequence[bytes]) -> None:
    """Refuse a request's images by their headers. A few bytes can declare a huge blank image."""
    total = 0
    for content in contents:
        with _opened(content) as image:
            total += image.width * image.height
    if total > MAX_PIXELS_PER_REQUEST:
        raise BadItem(
            f"The images have {total:,} pixels. Send at most {MAX_PIXELS_PER_REQUEST:,} at a time."
        )


def image_processor(source: str, trust_remote_code: bool) -> Any:
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    return AutoImageProcessor.from_pretrained(source, trust_remote_code=trust_remote_code)
