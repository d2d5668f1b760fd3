"""Each way of running a model, as a call with no arguments."""

import copy
import functools
import warnings
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

from bench.timing import Call, require_same

Inputs = tuple[Tensor, ...]


def _compiled(backend: str, **options: Any) -> Callable[[nn.Module, Inputs], Call]:
    def prepare(model: nn.Module, inputs: Inputs) -> Call:
        return functools.partial(
            torch.compile(model, backend=backend, options=options or None), *inputs
        )

    return prepare


def _frozen_inductor(model: nn.Module, inputs: Inputs) -> Call:
    call = _compiled("inductor", freezing=True)(model, inputs)
    with torch._inductor.config.patch(freezing=True):  # Dynamo reads it too, while it traces
        call()
    return call


def _onnx_runtime(model: nn.Module, inputs: Inputs) -> Call:
    import onnxruntime

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        # Exporting hands the weights to NumPy, after which XLA could no longer realign them.
        program: Any = torch.onnx.export(copy.deepcopy(model).eval(), inputs, verbose=False)
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = torch.get_num_threads()
    # Its threads would otherwise spin through the other contenders' turns.
    settings.add_session_config_entry("session.force_spinning_stop", "1")
    runtime = onnxruntime.InferenceSession(program.model_proto.SerializeToString(), settings)
    feed = {
        each.name: x.clone().numpy() for each, x in zip(runtime.get_inputs(), inputs, strict=False)
    }
    return lambda: runtime.run(None, feed)[0]


def _openvino(model: nn.Module, inputs: Inputs) -> Call:
    """With constant weights, and held to float32: it would pick bfloat16 where it can."""
    from openvino.frontend.pytorch.torchdynamo import backend

    options = {"aot_autograd": True, "config": {"INFERENCE_PRECISION_HINT": "f32"}}
    call = _compiled("openvino", **options)(copy.deepcopy(model), inputs)
    # It hands a graph that it cannot convert to Inductor, without a word.
    with mock.patch.object(backend, "compile_fx", side_effect=RuntimeError("not converted")):
        call()
    return call


def _torch_xla2(model: nn.Module, inputs: Inputs) -> Call:
    import jax
    import numpy as np
    import torch_xla2

    model = copy.deepcopy(model)
    for module in model.modules():  # it converts only what `state_dict()` holds
        module._non_persistent_buffers_set.clear()
    weights, function = torch_xla2.extract_jax(model)
    jitted, arrays = jax.jit(function), tuple(jax.numpy.asarray(x.clone().numpy()) for x in inputs)
    return lambda: np.array(jitted(weights, arrays))


CONTENDERS: dict[str, Callable[[nn.Module, Inputs], Call]] = {
    "eager": lambda model, inputs: functools.partial(model, *inputs),
    "onnxruntime": _onnx_runtime,  # early, because exporting makes Dynamo trace again
    "inductor": _compiled("inductor"),
    "xla": _compiled("xla"),
    "inductor frozen": _frozen_inductor,
    "xla frozen": _compiled("xla", freeze=True),
    "openvino": _openvino,  # last, because importing it changes a setting of Dynamo's
}
#: These change torch for the whole process, so each is timed beside eager in one of its own.
APART = {"torch-xla2": _torch_xla2}
#: Peers that may be missing, or unable to run a model.
OPTIONAL = ("onnxruntime", "openvino", "torch-xla2")


def prepared(contenders: dict[str, Any], *workload: Any) -> tuple[dict[str, Any], dict[str, str]]:
    """The calls that give eager's answer, and why the optional peers among the rest do not."""
    model, inputs = workload
    expected, calls, failures = model(*inputs), {}, {}
    for contender, prepare in contenders.items():
        try:
            call = prepare(model, inputs)
            require_same(contender, call(), expected)
            calls[contender] = call
        except Exception as error:
            if contender not in OPTIONAL:
                raise
            failures[contender] = f"{type(error).__name__}: {str(error)[:120]}"
    return calls, failures
