"""Reading and rewriting one of Dynamo's graphs before AOTAutograd traces it."""

import contextlib
import operator
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch._dynamo import trace_rules
from torch._higher_order_ops import effects as _effects
from torch._subclasses.fake_tensor import is_fake
from torch.fx import Graph, GraphModule, Node
from torch.utils._pytree import tree_leaves

from dynamo_xla.compat import modes, operators
from dynamo_xla.compat.patching import do_nothing, replaced

#: Where the functions live that do nothing but compute their result, or write to an argument.
_HOMES = {
    *("torch", "torch.functional", "torch.nn.functional", "torch._tensor", "torch._ops.aten"),
    *("torch._C._nn", "torch._C._special", "torch._C._linalg", "torch._C._fft", "_operator"),
}
_ASKING_AUTOGRAD = {"requires_grad_", "detach_", "retain_grad", "register_hook", "backward"}


def rewrite_calls(module: GraphModule, rewrite: Callable[[Node], bool]) -> None:
    """Apply `rewrite` to each node, in subgraphs too. It returns whether it changed the node."""
    for part in module.modules():
        if isinstance(part, GraphModule) and sum(map(rewrite, part.graph.nodes)):
            part.recompile()


def torch_calls(module: GraphModule) -> Iterator[tuple[Node, Callable[..., Any]]]:
    """Yield the calls of torch's own tensor functions, each under the autocast that it had."""
    entered: list[Any] = []
    try:
        for node in module.graph.nodes:
            if node.target is torch.amp._enter_autocast:
                entered.append(node.target(*node.args))
            elif node.target is torch.amp._exit_autocast and entered:
                node.target(entered.pop())
            elif node.op == "get_attr":
                part = operator.attrgetter(node.target)(module)
                is_under_autocast = any("autocast" in str(user.target) for user in node.users)
                if isinstance(part, GraphModule) and not is_under_autocast:
                    yield from torch_calls(part)
            elif node.op == "call_method" and node.target not in _ASKING_AUTOGRAD:
                if method := getattr(torch.Tensor, node.target, None):
                    yield node, method
            elif node.op == "call_function" and getattr(node.target, "__module__", None) in _HOMES:
                yield node, node.target
    finally:
        for each in reversed(entered):
            torch.amp._exit_autocast(each)


def autocast_state() -> Hashable:
    kinds = [kind for kind in ("cpu", "cuda") if torch.is_autocast_enabled(kind)]
    return tuple((kind, torch.get_autocast_dtype(kind)) for kind in kinds)


_FAILED = "Expected cond to be True, but got False."
_ASSERT = torch.ops.aten._assert_scalar.default


@contextlib.contextmanager
def traceable_tensor_checks() -> Iterator[None]:
    """Make `torch._check_tensor_all` traceable. torch 2.11 fails on its read of a value."""
    check = torch._check_tensor_all_with

    def check_without_reading(error: Any, condition: Any, message: Any = None) -> None:
        if not is_fake(condition):
            return check(error, condition, message)
        return torch._assert_async(condition.all(), message() if message else _FAILED)

    rules = trace_rules.torch_non_c_binding_in_graph_functions
    with contextlib.ExitStack() as stack:
        if "torch._check_tensor_all" in rules:
            stack.enter_context(replaced(torch, "_check_tensor_all_with", check_without_reading))
        yield


def assert_on_tensors(module: GraphModule) -> None:
    """Turn a `.item()` that is only asserted into an assertion on the tensor."""
    rewrite_calls(module, _as_tensor_assertion)


def _as_tensor_assertion(node: Node) -> bool:
    if (node.op, node.target) != ("call_method", "item"):
        return False
    asserted = [user for user in node.users if user.target is _ASSERT]
    derived = _derived_from(node)
    if not asserted or not all(_only_checks(each, {node, *derived}) for each in derived):
        return False
    message = str(asserted[-1].args[1])
    if message.startswith("Runtime assertion failed"):
        message = _FAILED
    for each in sorted(derived, reverse=True):
        node.graph.erase_node(each)
    node.op, node.target, node.args = "call_function", torch._assert_async, (node.args[0], message)
    node.meta = {key: value for key, value in node.meta.items() if "stack" in key}
    return True


def _derived_from(node: Node) -> set[Node]:
    found, pending = set[Node](), [node]
    while pending:
        fresh = pending.pop().users.keys() - found
        found |= fresh
        pending += fresh
    return found


def _only_checks(node: Node, known: set[Node]) -> bool:
    is_arithmetic = getattr(node.target, "__module__", None) == "_operator"
    return (is_arithmetic or node.target in (torch.sym_ite, _ASSERT)) and set(
        node.all_input_nodes
    ) <= known


_LINALG_CHECK = "aten::_linalg_check_errors"


@contextlib.contextmanager
def keeping_checks(module: GraphModule) -> Iterator[None]:
    """Keep the errors that eager raises, and that tracing drops on some versions of torch."""
    rewrite_calls(module, _check_classes)
    rewrite_calls(module, _drop_unwanted_weights)
    with contextlib.ExitStack() as stack:
        if _effects._get_effect(_LINALG_CHECK) is None:  # so it would pass for dead code
            handle = _effects._register_effectful_op(_LINALG_CHECK, _effects._EffectType.ORDERED)
            stack.callback(handle.destroy)
        yield


def _drop_unwanted_weights(node: Node) -> bool:
    """Return None for attention weights that were not asked for. Tracing gives an empty tensor."""
    if node.target is not torch._native_multi_head_attention:
        return False
    if node.args[10] if len(node.args) > 10 else node.kwargs.get("need_weights", True):
        return False
    for weights in [user for user in node.users if user.args[1] == 1]:
        weights.target, weights.args = do_nothing, ()
    return True


def _check_classes(node: Node) -> bool:
    if node.target is not torch._C._nn.one_hot:
        return False
    node.target = _checked_one_hot
    return True


def _checked_one_hot(input: torch.Tensor, num_classes: int = -1) -> torch.Tensor:
    result = torch._C._nn.one_hot(input, num_classes)
    in_range = ((input >= 0) & (input < result.shape[-1])).all()
    torch._assert_async(in_range, "one_hot: class values must be from 0 to num_classes - 1")
    return result


_NAMES = [
    *(
        f"{kind}{rank}d"
        for kind in ("upsample_nearest", "_upsample_nearest_exact")
        for rank in "123"
    ),
    *("upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d", "upsample_bicubic2d"),
]


def keep_interpolation_whole(module: GraphModule) -> None:
    """Trace it as one op. torch would decompose it, and its backward pass into a serial scatter."""
    functions = {F.interpolate, *(getattr(torch._C._nn, name) for name in _NAMES)}

    def wrap(node: Node) -> bool:
        if node.op != "call_function" or node.target not in functions:
            return False
        node.target = _traced_whole(node.target)
        return True

    rewrite_calls(module, wrap)


def _traced_whole(function: Any) -> Callable[..., Any]:
    def interpolate(*args: Any, **kwargs: Any) -> Any:
        is_whole = all(map(_suits_the_native_op, tree_leaves((args, kwargs))))
        with _without_python_kernels() if is_whole else contextlib.nullcontext():
            return function(*args, **kwargs)

    return interpolate


def _suits_the_native_op(argument: Any) -> bool:
    """Whether an argument lets interpolation stay whole: no symbolic size, and no integers."""
    if isinstance(argument, torch.Tensor):
        return argument.is_floating_point() and all(type(size) is int for size in argument.shape)
    return not isinstance(argument, torch.SymInt | torch.SymFloat)


def _without_python_kernels() -> contextlib.AbstractContextManager[None]:
    packets = [getattr(torch.ops.aten, name) for name in _NAMES]
    return operators.traced_as({op: None for each in packets for op in (each.default, each.vec)})


def functional_graph(function: Callable[..., Any], inputs: Sequence[Any]) -> Graph:
    """Trace a function that may call autograd, on fake tensors of these shapes and dtypes."""
    from torch._dispatch.python import enable_python_dispatcher
    from torch.fx.experimental.proxy_tensor import make_fx

    with modes.fake_mode():
        fakes = [torch.empty(x.shape, dtype=x.dtype) for x in inputs]
    # With Python's dispatcher, batch norm declares that it writes to its statistics.
    with torch.no_grad(), enable_python_dispatcher():
        settings: dict[str, Any] = {"tracing_mode": "fake", "_allow_non_fake_inputs": True}
        module = make_fx(lambda *given: function(*given), **settings)(*fakes)
        if any(operators.is_mutable(node.target) for node in module.graph.nodes):
            module = make_fx(torch.func.functionalize(module), **settings)(*fakes)
    module.graph.eliminate_dead_code()
    return module.graph
