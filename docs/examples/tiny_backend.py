"""An essay that runs: a `torch.compile` backend for XLA in a hundred lines.

It has the shape of dynamo-xla, and leaves out what makes that one exact and fast. Each part names
the room of the package that does the same job.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import torch
from functorch.compile import aot_module_simplified, make_boxed_func
from torch.fx import GraphModule, Interpreter, Node
from torch.fx.passes.split_module import split_module

aten = torch.ops.aten
counts: Counter[str] = Counter()

# 1. The op table (lowering/ops/).
#
# torch has thousands of functions, but tracing reduces them to ATen ops. A rule says what one op
# means, as a function of JAX arrays with the op's own signature.

RULES: dict[Any, Callable[..., Any]] = {
    aten.t.default: lambda x: x.T,
    aten.view.default: lambda x, size: x.reshape(size),
    aten.detach.default: lambda x: x,
    aten.mm.default: lambda x, y: x @ y,
    aten.addmm.default: lambda bias, x, y: bias + x @ y,
    aten.mul.Tensor: lambda x, y: x * y,
    aten.tanh.default: jnp.tanh,
    aten.tanh_backward.default: lambda grad, y: grad * (1 - y * y),
    aten.sum.dim_IntList: lambda x, dims, keepdim=False: x.sum(tuple(dims), keepdims=keepdim),
}

# 2. Lowering (lowering/interpreter.py).
#
# Run the graph with a rule in place of each op. JAX hands us tracers instead of numbers, so this
# computes nothing: it writes down a StableHLO program.


class OnArrays(Interpreter):
    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        return RULES[target](*args, **kwargs)


# 3. Compiling (compiling/) and launching (runtime/).
#
# XLA compiles for fixed shapes, so a segment keeps one executable for each that it has met. Tensors
# cross through DLPack. XLA runs asynchronously, and torch may overwrite an input as soon as we
# return, so we wait for the results. The real launcher also updates weights in place.


class Segment(torch.nn.Module):
    def __init__(self, module: GraphModule) -> None:
        super().__init__()
        self.function = jax.jit(lambda *arrays: OnArrays(module).run(*arrays))
        self.executables: dict[Any, Any] = {}

    def forward(self, *tensors: torch.Tensor) -> Any:
        arrays = [jnp.from_dlpack(tensor.detach().contiguous()) for tensor in tensors]
        key = tuple((array.shape, array.dtype) for array in arrays)
        if key not in self.executables:
            counts["compiles"] += 1
            self.executables[key] = self.function.lower(*arrays).compile()
        counts["executions"] += 1
        results = jax.block_until_ready(self.executables[key](*arrays))
        return jax.tree.map(torch.from_dlpack, results)


# 4. Partitioning (graph/).
#
# An op without a rule must still give eager's answer, and nobody may be left in doubt that it ran
# there. So cut the graph at such ops. Runs of known ops become segments, and torch runs the rest.


def partitioned(module: GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
    piece_of: dict[Node, int] = {}
    piece = 0  # even for XLA, odd for eager
    for node in module.graph.nodes:
        if node.op == "call_function":
            piece += piece % 2 != (node.target not in RULES)
            piece_of[node] = piece
    host = split_module(module, module, piece_of.__getitem__)
    for name, part in list(host.named_children()):
        ops = [node.target for node in part.graph.nodes if node.op == "call_function"]
        if ops[0] in RULES:
            setattr(host, name, Segment(part))
        else:
            part.register_forward_pre_hook(lambda *_, ops=ops: counts.update(map(str, ops)))
    return make_boxed_func(host)


# 5. The entry point (frontend/).
#
# Dynamo reads Python bytecode, and calls a backend with each stretch that it could trace.
# AOTAutograd turns that into functional ATen, with a second graph for the backward pass. Gradients
# therefore need nothing new: they are more ops for the same table.


def tiny_xla(module: GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
    return aot_module_simplified(module, example_inputs, fw_compiler=partitioned)


# 6. Trying it. `erf` has no rule here, so XLA runs the ops around it, and torch that one.

first, second = torch.nn.Linear(4, 8), torch.nn.Linear(8, 2)


def model(x: torch.Tensor) -> torch.Tensor:
    return second(first(x).tanh().erf())


x = torch.randn(3, 4)
ours, eager = torch.compile(model, backend=tiny_xla)(x), model(x)
torch.testing.assert_close(ours, eager)
torch.testing.assert_close(*(torch.autograd.grad(y.sum(), first.weight) for y in (ours, eager)))
print(f"Results and gradients match eager: {dict(counts)}")
