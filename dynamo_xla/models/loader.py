"""MODEL is a Hugging Face model or adapter, a GGUF file, `file.py:factory`, or a bundle."""

import dataclasses
import importlib.util
import inspect
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from dynamo_xla.bundle import manifest
from dynamo_xla.integrations import gguf_files, huggingface, tasks
from dynamo_xla.integrations.chat import Generation
from dynamo_xla.model import Model, ModelError
from dynamo_xla.models import builtin


def load_model(
    spec: str | None, *, trust_remote_code: bool = False, dtype: Any = torch.float32
) -> Model:
    """Load MODEL with example inputs. `dtype` is for Hugging Face models, and may be "auto"."""
    if spec is None:
        return _from_pair("small-gpt", builtin.small_gpt())
    file, colon, factory = spec.rpartition(":")
    if colon and file.endswith(".py"):
        return _from_factory(Path(file), factory)
    path = Path(spec)
    if spec.endswith(".py"):
        raise ModelError(f"Name the function in {spec} that returns the model, as {spec}:factory.")
    if _is_bundle(spec):
        return _from_bundle(path, None)
    if path.is_dir() and not (path / "config.json").exists():
        if (path / huggingface.ADAPTER_CONFIG).exists():
            return huggingface.load_adapter(spec, trust_remote_code, dtype)
        raise ModelError(f"{spec} has no config.json or {manifest.FILE}, so it is no model folder.")
    looks_like_path = spec.startswith((".", "/", "~")) or spec.count("/") > 1 or path.is_file()
    if not spec.strip() or (looks_like_path and not path.is_dir()):
        raise ModelError(f"There is no folder {spec!r}. Check the path.")
    return huggingface.load(spec, trust_remote_code, dtype)


def load_for_serving(
    spec: str,
    *,
    trust_remote_code: bool,
    dtype: str | None,
    quantize: str | None,
    device: str | None,
) -> Model:
    """Load MODEL with its task.

    Without `dtype`, a Hugging Face model is float32, and others stay as given.
    """
    if _is_bundle(spec):
        if quantize or dtype not in (None, "auto"):
            raise ModelError("A bundle's dtypes are fixed. Leave out --dtype and --quantize.")
        return _with_own_task(_from_bundle(Path(spec), device), Path(spec))
    wanted = "auto" if dtype == "auto" else getattr(torch, dtype or "float32")
    if (file := None if ".py:" in spec else gguf_files.find(spec)) is not None:
        return _from_gguf(file, spec, wanted, quantize)
    model = load_model(spec, trust_remote_code=trust_remote_code, dtype=wanted)
    if model.source is None and dtype not in (None, "auto"):
        floats = {name: x.to(wanted) for name, x in model.tensors.items() if x.is_floating_point()}
        model = Model(model.name, model.function.to(wanted), {**model.inputs, **floats})
    model = tasks.with_task(model, trust_remote_code)
    if quantize:
        from dynamo_xla.integrations import quantization

        {"int8": quantization.to_int8, "int4": quantization.to_int4}[quantize](model.function)
    return model


def _from_gguf(file: Path, spec: str, dtype: Any, quantize: str | None) -> Model:
    from dynamo_xla.integrations import gguf_models

    if quantize:
        raise ModelError("A GGUF file's weights are used as they are. Leave out --quantize.")
    model = gguf_models.load(file, spec, dtype)
    return dataclasses.replace(model, task=Generation(model.function, model.tokenizer))


def _is_bundle(spec: str) -> bool:
    return Path(spec).is_dir() and manifest.is_bundle(Path(spec))


def _with_own_task(model: Model, folder: Path) -> Model:
    bundle = model.function
    if "task" not in bundle.manifest["files"]:
        return model
    archive = manifest.path_of(folder, bundle.manifest["files"]["task"])
    files = sorted(filter(Path.is_file, folder.iterdir()))
    return tasks.unpacked(dataclasses.replace(model, files=files), archive, bundle.weights)


def _from_factory(file: Path, factory: str) -> Model:
    if not file.is_file():
        raise ModelError(f"There is no file {file}. Check the path.")
    spec: Any = importlib.util.spec_from_file_location(f"dynamo_xla_model_{abs(hash(file))}", file)
    source = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.insert(0, str(file.resolve().parent))  # as `python file.py` would
    spec.loader.exec_module(source)
    if not callable(getattr(source, factory, None)):
        raise ModelError(f"{file} has no function {factory!r}.")
    return _from_pair(file.stem, getattr(source, factory)())


def _from_pair(name: str, pair: Any) -> Model:
    if not (isinstance(pair, tuple | list) and len(pair) == 2 and isinstance(pair[0], nn.Module)):
        raise ModelError("The factory must return (module, example_inputs).")
    module, inputs = pair
    if not isinstance(inputs, Mapping):
        args = inputs if isinstance(inputs, tuple | list) else (inputs,)
        # Not `positional_names`: these are passed by keyword, so positional-only ones do not count.
        parameters = inspect.signature(module.forward).parameters.values()
        names = [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
        if len(names) < len(args):
            raise ModelError(
                f"There are {len(args)} example inputs, but forward names {len(names)} parameters."
            )
        inputs = dict(zip(names, args, strict=False))
    return Model(name, module.eval(), dict(inputs))


def _from_bundle(folder: Path, device: str | None) -> Model:
    from dynamo_xla.bundle import (
        reading,
    )  # it imports the op table, which a warm start does without

    try:
        bundle = reading.load(folder, device=device)
    except manifest.BundleError as error:
        raise ModelError(str(error)) from None
    symbols = bundle.manifest["symbols"]
    tensors = []
    for each in bundle.manifest["inputs"]:
        limits = [symbols.get(size) or {"min": size, "max": size} for size in each["shape"]]
        shape = [max(x["min"], min(8 if dim else 1, x["max"] or 8)) for dim, x in enumerate(limits)]
        dtype = getattr(torch, each["dtype"])
        tensors.append(
            torch.rand(shape).to(dtype)
            if dtype.is_floating_point
            else torch.ones(shape, dtype=dtype)
        )
    inputs = {
        name: manifest.decode_tree(tree, tensors) for name, tree in bundle.manifest["arguments"]
    }
    return Model(folder.resolve().name, bundle, inputs, manifest=bundle.manifest)
