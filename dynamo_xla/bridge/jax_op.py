"""The op that stands for a JAX function in a graph: its eager kernel, shapes, gradient and rule."""

import dataclasses
import itertools
import operator
import uuid
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import sympy
import torch
from jax import Array
from torch import Tensor

from dynamo_xla.compat import jaxprs, pjrt, symints
from dynamo_xla.dtypes import TO_NUMPY, TO_TORCH
from dynamo_xla.lowering.registry import lowers


@dataclasses.dataclass(eq=False)
class Function:
    """A JAX function from a flat list of arrays to another."""

    flat: Callable[..., Sequence[Array]]
    #: The user's own setting, under which it always runs.
    x64: bool
    #: For a gradient: the positions of the arguments that its results are shaped like.
    like: Sequence[int] | None = None
    key: str = dataclasses.field(default_factory=lambda: uuid.uuid4().hex)
    gradients: dict[Any, "Function"] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        _functions[self.key] = self

    def traced(self, types: Sequence[tuple[Any, Any]]) -> Any:
        """Its jaxpr for these shapes and dtypes. JAX would remember one for `flat` itself."""
        with pjrt.outside_traces(), jax.enable_x64(self.x64):
            arguments = [jax.ShapeDtypeStruct(shape, self.canonical(x)) for shape, x in types]
            return jax.make_jaxpr(lambda *arrays: self.flat(*arrays))(*arguments)

    def canonical(self, dtype: Any) -> Any:
        with jax.enable_x64(self.x64):
            return jax.dtypes.canonicalize_dtype(dtype)

    def gradient(self, wanted: Sequence[bool]) -> "Function":
        """From its arguments and the gradients of its inexact results, to the wanted gradients."""
        count, places = len(wanted), [*itertools.compress(itertools.count(), wanted)]

        def pull_back(*arrays: Array) -> list[Array]:
            def of_wanted(*own: Array) -> list[Array]:
                given = dict(zip(places, own, strict=True))
                results = self.flat(*(given.get(at, x) for at, x in enumerate(arrays[:count])))
                return [x for x in results if jnp.issubdtype(x.dtype, jnp.inexact)]

            # torch's gradient of a complex number is the conjugate of JAX's.
            back = jax.vjp(of_wanted, *(arrays[at] for at in places))[1]
            return [*map(jnp.conj, back([*map(jnp.conj, arrays[count:])]))]

        if (kind := tuple(wanted)) not in self.gradients:
            self.gradients[kind] = Function(pull_back, self.x64, places)
        return self.gradients[kind]


_functions: weakref.WeakValueDictionary[str, Function] = weakref.WeakValueDictionary()


def _function(key: str) -> Function:
    if key not in _functions:
        raise RuntimeError("A graph with call_jax runs only in the process that traced it.")
    return _functions[key]


@torch.library.custom_op("dynamo_xla::call_jax", mutates_args=())
def call_jax_op(tensors: list[Tensor], key: str) -> list[Tensor]:
    function, dense = _function(key), torch.contiguous_format
    home = tensors[0].device if tensors else torch.device("cpu")
    with jax.enable_x64(function.x64):
        # Copies, since JAX takes its arrays to be immutable, and may keep them.
        arrays = [jax.dlpack.from_dlpack(x.detach().clone(memory_format=dense)) for x in tensors]
        results = function.flat(*arrays)
    return [torch.from_dlpack(x).to(home, copy=True, memory_format=dense) for x in results]


@call_jax_op.register_fake
def _shapes(tensors: list[Tensor], key: str) -> list[Tensor]:
    function, home = _function(key), tensors[0].device if tensors else "cpu"
    if function.like is not None:
        types = [
            (tensors[at].shape, function.canonical(TO_NUMPY[tensors[at].dtype]))
            for at in function.like
        ]
    else:
        types = _symbolic_types(function, tensors) or _types(function, tensors, int, int)
    return [torch.empty(shape, dtype=TO_TORCH[dtype], device=home) for shape, dtype in types]


def _types(function: Function, tensors: Sequence[Tensor], to_jax: Any, to_torch: Any) -> list[Any]:
    traced = function.traced([([*map(to_jax, x.shape)], TO_NUMPY[x.dtype]) for x in tensors])
    return [([*map(to_torch, result.shape)], result.dtype) for result in traced.out_avals]


def _symbolic_types(function: Function, tensors: Sequence[Tensor]) -> list[Any] | None:
    """The results' types for all sizes. None if the function needs them fixed."""
    sizes = {
        symints.expr_or_int(n): n for x in tensors for n in x.shape if isinstance(n, torch.SymInt)
    }
    if not sizes:
        return None
    names = [f"size{number}" for number in range(len(sizes))]
    dims = dict(zip(sizes, jax.export.symbolic_shape(", ".join(names)), strict=True))
    functions = {
        "floordiv": operator.floordiv,
        "mod": operator.mod,
        "max_": torch.sym_max,
        "min_": torch.sym_min,
    }

    def in_torch(dim: Any) -> Any:
        text = str(dim).replace("max(", "max_(").replace("min(", "min_(")
        expr = sympy.sympify(text, {name: sympy.Function(name) for name in functions})
        return sympy.lambdify(names, expr, [functions])(*sizes.values())

    def hinted(types: list[Any]) -> list[Any]:
        return [([*map(symints.size_hint, shape)], dtype) for shape, dtype in types]

    try:
        found = _types(function, tensors, lambda n: dims.get(symints.expr_or_int(n), n), in_torch)
    except Exception:  # anything that the function does with a size; it is tried again with numbers
        return None
    # To JAX, a symbolic size is simply unequal to any number.
    return found if hinted(found) == _types(function, tensors, symints.size_hint, int) else None


def _save(ctx: Any, inputs: Any, output: list[Tensor]) -> None:
    ctx.function = _function(inputs[1])
    ctx.wanted = [x.requires_grad for x in inputs[0]]
    ctx.is_inexact = [x.is_floating_point() or x.is_complex() for x in output]
    ctx.save_for_backward(*inputs[0])


def _backward(ctx: Any, grads: list[Tensor]) -> tuple[list[Tensor | None], None]:
    given = [*ctx.saved_tensors, *itertools.compress(grads, ctx.is_inexact)]
    found = iter(call_jax_op(given, ctx.function.gradient(ctx.wanted).key))
    return [next(found) if is_wanted else None for is_wanted in ctx.wanted], None


call_jax_op.register_autograd(_backward, setup_context=_save)


@lowers(call_jax_op, runs_users_code=True)
def _rule(arrays: Sequence[Array], key: str) -> list[Array]:
    function = _function(key)
    traced = function.traced([(x.shape, x.dtype) for x in arrays])
    given = [x.astype(function.canonical(x.dtype)) for x in arrays]
    return jaxprs.as_function(traced)(*given)
