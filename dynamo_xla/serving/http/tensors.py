"""The Open Inference Protocol v2's infer messages, with Triton's binary tensor extension."""

import codecs
import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pydantic_core
import torch
from torch import Tensor

from dynamo_xla.dtypes import TO_NUMPY, numpy_copy, tensor_copy
from dynamo_xla.serving.batch.engine import Engine
from dynamo_xla.serving.batch.specs import BATCH, OPTIONAL, Spec
from dynamo_xla.serving.http.bodies import MAX_VALUES, as_integers, dump_json, parse_json
from dynamo_xla.serving.settings import RequestError, shown

HEADER_LENGTH = "Inference-Header-Content-Length"
_MAX_RANK = 16
DATATYPES = {
    torch.bool: "BOOL",
    torch.float16: "FP16",
    torch.bfloat16: "BF16",
    torch.float32: "FP32",
    torch.float64: "FP64",
    **{
        getattr(torch, f"{s}int{n}"): f"{s.upper()}INT{n}"
        for s in ("", "u")
        for n in (8, 16, 32, 64)
    },
}


@dataclass(frozen=True)
class InferRequest:
    id: str | None
    inputs: dict[str, Tensor]
    #: The wanted outputs, and whether each goes as bytes.
    outputs: dict[str, bool]


def field(message: Mapping[str, Any], key: str, kind: type, default: Any = None) -> Any:
    value = message.get(key)
    if value is not None and type(value) is not kind:
        names = {dict: "an object", list: "an array", str: "a string", bool: "true or false"}
        raise RequestError(
            f'"{key}" must be {names.get(kind, "a whole number")}, not {shown(value)}.'
        )
    return default if value is None else value


def parse_request(body: bytes, header_length: str | None, engine: Engine) -> InferRequest:
    inputs, outputs, split = engine.inputs, engine.outputs, len(body)
    most = MAX_VALUES + _most_values(inputs, engine.sizes.rows[-1], engine.sizes.lengths[-1])
    if header_length is not None:
        if not (
            header_length.isdecimal() and len(header_length) < 19 and int(header_length) <= split
        ):
            raise RequestError(f"{HEADER_LENGTH} must be a byte count within the body's {split}.")
        split = int(header_length)
    message, binary = parse_json(body[:split], most, _loads), memoryview(body)[split:]
    tensors = {}
    for name, entry in _entries(message, "inputs", inputs).items():
        size = field(field(entry, "parameters", dict, {}), "binary_data_size", int)
        tensors[name] = _tensor(name, entry, inputs[name], size, binary)
        binary = binary[size or 0 :]
    if len(binary):
        raise RequestError(
            f"The body has {len(binary)} bytes that no binary_data_size accounts for."
        )
    as_bytes = field(field(message, "parameters", dict, {}), "binary_data_output", bool, False)
    wanted = {}
    for name, entry in (
        _entries(message, "outputs", outputs) or {name: {} for name in outputs}
    ).items():
        parameters = field(entry, "parameters", dict, {})
        if parameters.get("classification") or "shared_memory_region" in parameters:
            raise RequestError("The classification and shared-memory extensions are not supported.")
        wanted[name] = field(parameters, "binary_data", bool, as_bytes)
    return InferRequest(field(message, "id", str), tensors, wanted)


def _loads(text: bytes) -> Any:
    """Parse JSON with NaN and Infinity, several times as fast as `json` does on numbers."""
    return pydantic_core.from_json(text.removeprefix(codecs.BOM_UTF8))


def _entries(message: Mapping[str, Any], key: str, known: Mapping[str, Spec]) -> dict[str, Any]:
    found = {}
    for entry in field(message, key, list, []):
        if not isinstance(entry, dict):
            raise RequestError(f'Each of "{key}" must be an object.')
        name = field(entry, "name", str)
        if name not in known:
            raise RequestError(
                f"Unknown name {shown(name)}. The model's {key} are: {', '.join(known)}."
            )
        if name in found:
            raise RequestError(f'{name} is listed twice in "{key}".')
        found[name] = entry
    return found


def _tensor(name: str, entry: Any, spec: Spec, size: int | None, binary: memoryview) -> Tensor:
    datatype, dtype = DATATYPES[spec.dtype], TO_NUMPY[spec.dtype]
    if entry.get("datatype") != datatype:
        raise RequestError(
            f"{name} has datatype {shown(entry.get('datatype'))}; expected {datatype}."
        )
    shape = as_integers(field(entry, "shape", list))
    if (
        shape is None
        or len(shape) > _MAX_RANK
        or not all(type(n) is int and 0 < n < 2**31 for n in shape)
    ):
        raise RequestError(
            f"The shape of {name} must be whole sizes from 1 up, with no quotes, "
            f"that fit {spec.protocol_shape()}, where -1 is any size."
        )
    count = math.prod(shape)
    if size is None:
        return tensor_copy(
            _from_json(name, field(entry, "data", list), shape, dtype).reshape(shape)
        )
    if size != count * dtype.itemsize or size > len(binary) or "data" in entry:
        raise RequestError(
            f'{name} with shape {shape} needs {count * dtype.itemsize} bytes and no "data", but '
            f"its binary_data_size is {size} and {len(binary)} bytes are left in the body."
        )
    values = np.frombuffer(binary[:size], np.uint8 if dtype == np.bool_ else dtype)
    return tensor_copy(values.astype(dtype).reshape(shape))


def _from_json(name: str, data: list[Any] | None, shape: list[int], dtype: np.dtype) -> np.ndarray:
    if data is None:
        raise RequestError(f'{name} has neither "data" nor a binary_data_size.')
    if data and isinstance(data[0], list):
        data = [data]
        for size in shape:
            if not all(isinstance(row, list) and len(row) == size for row in data):
                raise RequestError(f"The nested data of {name} does not have the shape {shape}.")
            data = list(itertools.chain.from_iterable(data))
    if len(data) != math.prod(shape):
        raise RequestError(
            f"{name} has {len(data)} elements, but shape {shape} needs {math.prod(shape)}."
        )
    allowed: set[type] = (
        {bool} if dtype.kind == "b" else {int} if dtype.kind in "iu" else {int, float}
    )
    if allowed == {int} and float in map(type, data):
        data = as_integers(data)
    if not set(map(type, data)) <= allowed:
        culprit = next(value for value in data if type(value) not in allowed)
        raise RequestError(
            f"The data of {name} holds {shown(culprit)}, which is not a {dtype} value."
        )
    try:
        with np.errstate(over="raise"):
            return np.array(data, dtype if dtype.kind in "biu" else np.float64).astype(dtype)
    except (OverflowError, FloatingPointError):
        raise RequestError(f"The data of {name} holds a number out of range for {dtype}.") from None


def _most_values(inputs: Mapping[str, Spec], rows: int, length: int) -> int:
    """The number of JSON values in the model's largest request, with its data nested."""
    shapes = [spec.sized(rows, length) for spec in inputs.values()]
    return sum(2 * math.prod(shape[:end]) for shape in shapes for end in range(len(shape) + 1))


def described(specs: Mapping[str, Spec]) -> list[dict[str, Any]]:
    return [
        {"name": name, "datatype": DATATYPES[spec.dtype], "shape": spec.protocol_shape()}
        for name, spec in specs.items()
    ]


def model_config(engine: Engine) -> dict[str, Any]:
    """The model's config in Triton's form.

    With a batch size, its shapes leave that dimension out.
    """
    has_rows = all(spec.shape[:1] == (BATCH,) for spec in engine.outputs.values())

    def entries(specs: Mapping[str, Spec]) -> list[dict[str, Any]]:
        return [
            {"name": x["name"], "data_type": f"TYPE_{x['datatype']}", "dims": x["shape"][has_rows:]}
            for x in described(specs)
        ]

    return {
        "max_batch_size": engine.sizes.rows[-1] * has_rows,
        "input": [x | {"optional": x["name"] in OPTIONAL} for x in entries(engine.inputs)],
        "output": entries(engine.outputs),
        **({"dynamic_batching": {}} if engine.batching else {}),
    }


def build_response(
    model: str, request: InferRequest, results: Mapping[str, Tensor]
) -> tuple[bytes, int | None]:
    """The body, and the length of its JSON part if bytes follow that."""
    outputs, chunks, finite = [], [], True
    for name, as_bytes in request.outputs.items():
        tensor = results[name]
        values = numpy_copy(tensor).reshape(-1)
        entry: dict[str, Any] = {
            "name": name,
            "datatype": DATATYPES[tensor.dtype],
            "shape": [*tensor.shape],
        }
        if as_bytes:
            chunks.append(values.tobytes())
            entry["parameters"] = {"binary_data_size": values.nbytes}
        else:
            is_half = tensor.is_floating_point() and values.itemsize == 2
            entry["data"] = values.astype(np.float32) if is_half else values
            finite &= bool(np.isfinite(entry["data"]).all())
        outputs.append(entry)
    message = {"model_name": model, "model_version": "1", "outputs": outputs}
    if request.id is not None:
        message["id"], finite = request.id, finite and request.id.isascii()
    header = dump_json(message, finite=finite)
    return b"".join([header, *chunks]), len(header) if chunks else None
