"""What a Hugging Face model is for, and keeping that in a bundle."""

import dataclasses
import io
import json
import tempfile
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from dynamo_xla.integrations import classifiers, huggingface, rerankers, sentences
from dynamo_xla.integrations.chat import Generation
from dynamo_xla.integrations.classifiers import Classification
from dynamo_xla.integrations.sentences import Embedding
from dynamo_xla.integrations.whisper import Transcription, load_processor
from dynamo_xla.model import Model

_KINDS: dict[str, Any] = {
    each.kind: each
    for each in (Embedding, Classification, rerankers.CrossEncoding, Generation, Transcription)
}
_SETTINGS = "task.json"
_USUAL_LIMIT = 512


def with_task(model: Model, trust_remote_code: bool) -> Model:
    """Attach a task to a model whose files say that it embeds, classifies, reranks or generates."""
    if model.source is None:
        return model
    module, source = model.function, model.source
    task: Any = None
    class_name = type(module).__name__
    head = " ".join([class_name, *huggingface.auto_classes(module.config, class_name)])
    has_text = model.tokenizer is not None
    with huggingface.explained(source):
        saved_as = sentences.saved_kind(source) if has_text else None
        if saved_as == "CrossEncoder":
            return rerankers.as_cross_encoder(model, trust_remote_code)
        if "ForSequenceClassification" in head and has_text:
            limit = model.max_length or _USUAL_LIMIT
            task = Classification(module.config, model.tokenizer, limit)
            inputs = {k: v for k, v in model.inputs.items() if not k.startswith("decoder_")}
            model = dataclasses.replace(model, inputs=inputs)  # the head makes those itself
        elif saved_as == "SentenceTransformer":
            return sentences.as_embedder(model, trust_remote_code)
        elif "ForImageClassification" in head and _has_processor(source):
            processor = classifiers.image_processor(source, trust_remote_code)
            task = Classification(module.config, processor, None)
            model = _at_the_processors_size(model, processor)
        elif has_text and not saved_as and module.can_generate():
            task = Generation(module, model.tokenizer)
        elif class_name == "WhisperForConditionalGeneration" and _has_processor(source):
            task = Transcription(module, load_processor(source))
    return dataclasses.replace(model, task=task)


def _has_processor(source: str) -> bool:
    names = "preprocessor_config.json", "processor_config.json"
    return any(huggingface.find_file(source, name) for name in names)


def _at_the_processors_size(model: Model, processor: Any) -> Model:
    from PIL import Image

    example = model.inputs["pixel_values"]
    pixels = processor(Image.radial_gradient("L").convert("RGB"), return_tensors="pt").pixel_values
    inputs = {"pixel_values": pixels.to(example.dtype)}
    return model if pixels.shape == example.shape else dataclasses.replace(model, inputs=inputs)


def packed(model: Model) -> bytes:
    """A zip archive of all that the task needs besides the weights."""
    content = io.BytesIO()
    with tempfile.TemporaryDirectory() as scratch, zipfile.ZipFile(content, "w") as archive:
        settings = model.task.save(Path(scratch))
        facts = {"kind": model.task.kind, "max_length": model.max_length, "pad": model.pad_token}
        Path(scratch, _SETTINGS).write_text(json.dumps(settings | facts))
        for path in sorted(filter(Path.is_file, Path(scratch).rglob("*"))):
            entry = zipfile.ZipInfo(path.relative_to(scratch).as_posix())  # with no date
            archive.writestr(entry, path.read_bytes(), zipfile.ZIP_DEFLATED)
    return content.getvalue()


def unpacked(model: Model, archive: Path, weights: Mapping[str, Tensor]) -> Model:
    huggingface.library(str(archive.parent))
    with tempfile.TemporaryDirectory() as scratch, huggingface.explained(str(archive.parent)):
        with zipfile.ZipFile(archive) as files:
            files.extractall(scratch)
        settings = json.loads(Path(scratch, _SETTINGS).read_text())
        task = _KINDS[settings["kind"]].restore(Path(scratch), settings, weights)
    facts = {"max_length": settings["max_length"], "pad_token": settings["pad"]}
    return dataclasses.replace(model, task=task, **facts)
