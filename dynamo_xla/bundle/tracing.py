"""From a module to a `jax.export` program, through `torch.export` and the op table."""

import contextlib
import functools
import inspect
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import sympy
import torch
from torch import Tensor, nn
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Graph, Node

from dynamo_xla import devices
from dynamo_xla.bundle import aten_graph, guards
from dynamo_xla.bundle import manifest as format_
from dynamo_xla.bundle.program import constraints
from dynamo_xla.compat import modes, node_meta, operators, pjrt, pytree, symints
from dynamo_xla.dtypes import TO_NUMPY, name_of
from dynamo_xla.errors import GraphBreakError, LoweringError
from dynamo_xla.layout import Layout
from dynamo_xla.lowering import context, eager_checks, nodes, registry, support, symbolic
from dynamo_xla.lowering.padding import batch_independence
from dynamo_xla.lowering.passes import normalise
from dynamo_xla.lowering.program import Program, Results
from dynamo_xla.lowering.targets import ELSEWHERE, target_for
from dynamo_xla.user_code import positional_names

_WRITES = (
    OutputKind.BUFFER_MUTATION,
    OutputKind.USER_INPUT_MUTATION,
    OutputKind.PARAMETER_MUTATION,
)


@dataclass(frozen=True)
class Traced:
    #: None if no platform was asked for. Then `function` is the portable program.
    exported: Any
    function: Callable[..., Sequence[jax.Array]]
    types: Sequence[jax.ShapeDtypeStruct]
    weights: dict[str, Tensor]
    #: The manifest, but for its format and files.
    description: dict[str, Any]
    #: None if it has no form in JSON.
    aten_graph: dict[str, Any] | None


def trace(module: nn.Module, args: Any, dynamic_shapes: Any, platforms: Sequence[str]) -> Traced:
    args, kwargs = ((), dict(args)) if isinstance(args, Mapping) else (tuple(args), {})
    if (program := _with_sizes_of_one(module, args, kwargs, dynamic_shapes)) is not None:
        with contextlib.suppress(GraphBreakError):
            return _lowered(program, module, args, kwargs, platforms)
    # Some models need torch's default: a size of 1 in the example is fixed, and others are over 1.
    return _lowered(_in_aten(module, args, kwargs, dynamic_shapes), module, args, kwargs, platforms)


def _with_sizes_of_one(module: nn.Module, args: Any, kwargs: Any, dynamic_shapes: Any) -> Any:
    """The program for free sizes that may be 1, or None if torch cannot trace it so."""
    try:
        with symints.guarding_sizes_of_one():
            program = _in_aten(module, args, kwargs, dynamic_shapes)
    except Exception:  # of many kinds; a fault of the model's is raised by the default trace too
        return None
    return None if _keeps_a_size_that_eager_squeezes(program.graph) else program


def _lowered(
    program: Any, module: nn.Module, args: Any, kwargs: Any, platforms: Sequence[str]
) -> Traced:
    graph, signature = program.graph, program.graph_signature
    normalise(graph)
    nodes.remove_unused(graph, lambda node: not support.is_tensor_op(node))  # guards replace these
    _refuse_unsupported(graph)

    placeholders = graph.find_nodes(op="placeholder")
    stored = program.state_dict | program.constants
    weights: dict[str, Tensor] = {}
    first_use: dict[int, Node] = {}
    inputs: list[Node] = []
    by_target: dict[Any, Node] = {}
    for node, spec in zip(placeholders, signature.input_specs, strict=True):
        by_target[spec.target or node.name] = node
        if spec.kind is InputKind.USER_INPUT and isinstance(nodes.example(node), Tensor):
            inputs.append(node)
        elif spec.kind is InputKind.TOKEN:
            weights[node.name] = torch.empty(0)
        elif spec.kind is InputKind.USER_INPUT:  # a constant, which the graph has absorbed
            if node.users:
                raise TypeError(
                    f"Only tensors can vary, but {node.name} is a number. Pass a tensor."
                )
            graph.erase_node(node)
        elif (twin := first_use.setdefault(id(stored[spec.target]), node)) is not node:
            node.replace_all_uses_with(twin)  # a tied weight is stored once
            by_target[spec.target] = twin
            graph.erase_node(node)
        else:
            weights[str(spec.target)] = stored[spec.target]
    placeholders = graph.find_nodes(op="placeholder")

    results = list(zip(graph.output_node().args[0], signature.output_specs, strict=True))  # type: ignore[arg-type]
    writes = sorted(
        (placeholders.index(by_target[s.target]), n) for n, s in results if s.kind in _WRITES
    )
    returned = [node for node, spec in results if spec.kind is OutputKind.USER_OUTPUT]
    outputs = [node for node in returned if isinstance(nodes.example(node), Tensor)]
    graph.output_node().args = ([node for _, node in writes] + outputs,)

    def takes_one(symbol: Any) -> bool:
        return not writes and _agrees_at_one(
            module, (args, kwargs), graph, [*weights.values()], symbol
        )

    sizes, first_equal, symbols, assumed = _symbolic_sizes(
        inputs, program.range_constraints, takes_one
    )
    layouts = [_layout(node, sizes) for node in placeholders]
    draws = len(support.random_ops(graph))
    updated = [index for index, _ in writes]
    dense = [Layout.contiguous(t.dtype, [1] * t.dim()) for t in nodes.example(outputs)]
    program_for = functools.partial(Program, graph, layouts, (), updated, dense, exported=True)
    types = [jax.ShapeDtypeStruct(layout.shape, TO_NUMPY[layout.dtype]) for layout in layouts]
    types += [jax.ShapeDtypeStruct((), TO_NUMPY[torch.int64])] * bool(draws)
    exported, function, lowered = _exported(program_for, types, platforms, draws)

    arguments, input_names = _encode_arguments(module, args, kwargs)
    position = {id(node): index for index, node in reversed(list(enumerate(outputs)))}
    result = pytree.tree_unflatten(returned, program.call_spec.out_spec)
    result_tree = format_.encode_tree(result, lambda leaf: position.get(id(leaf)))
    graph_nodes = list(graph.nodes)
    description = {
        "platforms": list(platforms),
        "weights": list(weights),
        "inputs": [
            {"name": name, **_tensor_type(layout.dtype, layout.shape)}
            for name, layout in zip(input_names, layouts[len(weights) :], strict=True)
        ],
        "outputs": [
            _tensor_type(d.dtype, s) for d, s in zip(dense, lowered.output_shapes, strict=True)
        ],
        "symbols": symbols,
        "guards": assumed,
        "arguments": arguments,
        "result": result_tree,
        "updated": updated,
        "random": bool(draws),
        "independent_rows": not updated and _has_independent_rows(graph, inputs),
        "checks": [
            {"error": c.error, "message": c.message, "op": nodes.op_name(graph_nodes[c.node])}
            for c in lowered.checks
        ],
    }
    stored_graph = aten_graph.encode(graph, first_equal) if "cpu" in platforms else None
    return Traced(exported, function, types, weights, description, stored_graph)


@torch.no_grad()
def _in_aten(module: nn.Module, args: Any, kwargs: Any, dynamic_shapes: Any) -> Any:
    program = torch.export.export(module, args, kwargs, dynamic_shapes=dynamic_shapes)
    if eager_checks.refused_call(program.graph_module, node_meta.EXAMPLE):
        # This raises eager's own error, unless only the trial's data was bad.
        module(*args, **kwargs)
    calls = program.graph.nodes
    writes = any(operators.is_mutable(node.target) for node in calls)
    if writes and (copying := next(filter(_copies_what_eager_views, calls), None)):
        raise GraphBreakError(
            f"{nodes.op_name(copying)} is a view only for some sizes, and the model writes in "
            "place.\n  Leave the sizes that reach this op out of dynamic_shapes."
        )
    return program.run_decompositions(_decompositions(program.graph))


def _copies_what_eager_views(node: Node) -> bool:
    """`reshape` and its like are traced as copies unless they are views for all sizes."""
    if not nodes.is_view(node) or not isinstance(result := nodes.example(node), Tensor):
        return False
    source = nodes.example(nodes.source_of(node))
    if not isinstance(source, Tensor) or result.untyped_storage() is source.untyped_storage():
        return False

    def concrete(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return symints.size_hint(value)
        shape, strides = ([*map(concrete, each)] for each in (value.shape, value.stride()))
        return torch.empty_strided(shape, strides, dtype=value.dtype, device=value.device)

    with modes.quiet_fake_mode():
        args, kwargs = pytree.tree_map(concrete, nodes.example([node.args, node.kwargs]))
        return node.target(*args, **kwargs).untyped_storage() is args[0].untyped_storage()  # type: ignore[operator]


def _keeps_a_size_that_eager_squeezes(graph: Graph) -> bool:
    """Tracing takes a free size not to be 1 in `squeeze`, with no guard. Asking here adds one."""
    for node in graph.nodes:
        if nodes.op_name(node).startswith(("aten.squeeze.", "aten.squeeze_copy.")):
            shape = nodes.example(node.args[0]).shape
            dims = pytree.tree_leaves(node.args[1:]) if node.args[1:] else range(len(shape))
            sizes = [shape[dim] for dim in dims if shape]
            if any(isinstance(size, torch.SymInt) and size == 1 for size in sizes):
                return True
    return False


def _has_independent_rows(graph: torch.fx.Graph, inputs: Sequence[Node]) -> bool:
    """Whether each output row depends on the same input row alone.

    Only then may a server batch it.
    """
    firsts = {symints.expr_or_int(x.shape[0] if x.dim() else 1) for x in nodes.example([*inputs])}
    batch = firsts.pop() if len(firsts) == 1 else None
    return getattr(batch, "is_Symbol", False) and batch_independence.mixing_op(graph, batch) is None


def _exported(
    program_for: Callable[..., Program], types: Sequence[Any], platforms: Sequence[str], draws: int
) -> tuple[Any, Callable[..., Sequence[jax.Array]], Results]:
    """Export one program for each platform, from its own target.

    Also returns the function that was exported, and the last program's results.
    """
    results: list[Results] = []

    def run_on(platform: str, *arrays: jax.Array) -> Sequence[jax.Array]:
        target = target_for(platform) if platforms else ELSEWHERE
        program = program_for(
            target, earlier_checks=results[-1].checks if results and platforms else ()
        )
        # Without this, accelerators would multiply float32 with fewer bits.
        with jax.default_matmul_precision("highest" if target.precision else None):
            results.append(program(*arrays))
        return results[-1].arrays

    def function(*arrays: jax.Array) -> Sequence[jax.Array]:
        if draws:  # a bundle takes one seed, whatever it draws
            arrays = *arrays[:-1], context.mixed_seed(arrays[-1], jnp.arange(draws))
        if len(platforms) <= 1:
            return run_on("".join(platforms), *arrays)
        branches = {platform: functools.partial(run_on, platform) for platform in platforms}
        return jax.lax.platform_dependent(*arrays, **branches)

    devices.start_jax()
    with pjrt.own_jax_settings():
        jitted = jax.jit(function, keep_unused=True)
        if not platforms:
            jitted.trace(*types)
            return None, jitted, results[-1]
        try:
            return jax.export.export(jitted, platforms=platforms)(*types), jitted, results[-1]
        except LoweringError as error:
            if all(isinstance(size, int) for each in types for size in each.shape):
                raise
            raise GraphBreakError(
                f"A bundle cannot take changing sizes here. {error}\n  Leave the sizes that reach "
                "this op out of dynamic_shapes."
            ) from error


def _decompositions(graph: Graph) -> dict[Any, Any]:
    """The decompositions of ops without a rule, applied ahead since their sizes may be symbolic."""
    table = torch.export.default_decompositions().materialize() | operators.torch_decompositions()
    table |= registry.own_decompositions()
    table |= {
        n.target: own for n in graph.nodes if (own := registry.own_decomposition_for(n.target))
    }
    return {op: function for op, function in table.items() if registry.rule_for(op) is None}


def _refuse_unsupported(graph: torch.fx.Graph) -> None:
    problems = {
        f"  {nodes.op_name(node)}: {reason}"
        + (f"\n    {line}" if (line := nodes.line_of(node)) else ""): None
        for node in graph.nodes
        if support.is_tensor_op(node) and (reason := support.unsupported_reason(node))
    }
    if problems:
        raise GraphBreakError(
            "A bundle cannot fall back to eager, and XLA cannot run these ops:\n"
            + "\n".join(problems)
            + "\nReplace them, or give them rules with dynamo_xla.register_lowering."
        )


def _symbolic_sizes(
    inputs: Sequence[Node], ranges: Any, takes_one: Callable[[Any], bool]
) -> tuple[dict[Any, Any], dict[Any, Any], dict[str, Any], list[guards.Guard]]:
    """JAX's dimension and the manifest's for each symbol, and then `symbols` and `guards`."""
    traced = [n for x in nodes.example([*inputs]) for n in x.shape if isinstance(n, torch.SymInt)]
    found = sorted(symbolic.shape_symbols(nodes.example([*inputs])), key=str)
    conditions = symints.assumptions(traced[0]) if traced else []
    conditions = [c for c in conditions if c.free_symbols and c.free_symbols <= {*found}]
    symbols, first_equal = {}, _first_equal(found, conditions)
    conditions = [c for each in conditions if (c := each.xreplace(first_equal)).free_symbols]
    found = [symbol for symbol in found if first_equal[symbol] == symbol]
    for symbol in found:
        low, high = max(int(ranges[symbol].lower), 1), ranges[symbol].upper
        not_one = [c for c in conditions if c in (symbol > 1, symbol >= 2, sympy.Ne(symbol, 1))]
        if not_one and low <= 2:
            conditions, low = [c for c in conditions if c not in not_one], 2 - takes_one(symbol)
        symbols[str(symbol)] = {"min": low, "max": int(high) if high.is_Integer else None}
    limits = constraints(symbols)
    dims = jax.export.symbolic_shape(", ".join(symbols), constraints=limits) if found else ()
    sizes = {s: int(x) if x.is_Integer else dims[found.index(x)] for s, x in first_equal.items()}
    return sizes, first_equal, symbols, [*map(guards.encode, conditions)]


def _first_equal(symbols: Sequence[Any], conditions: Sequence[Any]) -> dict[Any, Any]:
    """Map symbols that must be equal to one of them, or to their number, as JAX needs."""
    first = {symbol: symbol for symbol in symbols}
    for condition in conditions:
        sides = [first.get(side, side) for side in condition.args]
        if isinstance(condition, sympy.Eq) and all(side.is_Atom for side in sides):
            kept, merged = sorted(sides, key=lambda side: side.is_Symbol)
            first = {symbol: kept if own == merged else own for symbol, own in first.items()}
    return first


def _agrees_at_one(
    module: nn.Module, arguments: Any, graph: Graph, weights: Sequence[Tensor], symbol: Any
) -> bool:
    """Whether the graph gives the module's results at size 1, although tracing ruled 1 out.

    Models often branch on that size only to skip work, as transformers does for its masks.
    """
    traced = iter(nodes.example(graph.find_nodes(op="placeholder")[len(weights) :]))
    generator = torch.Generator().manual_seed(0)

    def at_one(x: Any) -> Any:
        if not isinstance(x, Tensor):
            return x
        for dim, size in enumerate(map(symints.expr_or_int, next(traced).shape)):
            if not isinstance(size, int) and (cut := size.subs(symbol, 1)).is_Integer:
                x = x.narrow(dim, 0, max(int(cut), 0))
        # An example of zeros would hide most differences.
        noise = torch.rand(x.shape, generator=generator).to(x) if x.is_floating_point() else 0
        return (x + noise).to(x.dtype).contiguous()

    args, kwargs = pytree.tree_map(at_one, arguments)
    try:
        with torch.no_grad():
            with torch.random.fork_rng([]):
                expected = nodes.tensors_in(pytree.tree_leaves(module(*args, **kwargs)))
            with torch.random.fork_rng([]):
                given = nodes.tensors_in(pytree.tree_leaves((args, kwargs)))
                actual = nodes.GraphInterpreter(graph).run(*weights, *given)
        torch.testing.assert_close([*actual], expected, rtol=1e-3, atol=1e-4, equal_nan=True)
    except Exception:  # the model's own code, which may raise anything at this size
        return False
    return True


def _layout(node: Node, sizes: dict[Any, Any]) -> Layout:
    example = nodes.example(node)
    return Layout.contiguous(example.dtype, [symbolic.size_value(s, sizes) for s in example.shape])


def _tensor_type(dtype: torch.dtype, shape: Sequence[Any]) -> dict[str, Any]:
    return {"dtype": name_of(dtype), "shape": [s if isinstance(s, int) else str(s) for s in shape]}


def _encode_arguments(module: nn.Module, args: Any, kwargs: Any) -> tuple[list[Any], list[str]]:
    """The arguments as [name, tree] pairs, and a name for each tensor among them."""
    positional = positional_names(module)
    positional += [f"input_{index}" for index in range(len(positional), len(args))]
    named = {**dict(zip(positional, args, strict=False)), **kwargs}
    counter, names = itertools.count(), []
    for name, value in named.items():
        count = len(nodes.tensors_in(pytree.tree_leaves(value)))
        names += [name] if isinstance(value, Tensor) else [f"{name}_{i}" for i in range(count)]

    def number(leaf: Any) -> int | None:
        return next(counter) if isinstance(leaf, Tensor) else None

    trees = {name: format_.encode_tree(value, number) for name, value in named.items()}
    order = {name: index for index, name in enumerate(inspect.signature(module.forward).parameters)}
    return [
        [name, trees[name]] for name in sorted(trees, key=lambda n: order.get(n, len(order)))
    ], names
