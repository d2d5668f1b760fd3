"""`extract_jax`: a torch module as a pure JAX function.

The module is traced once for each signature. Its gradient is traced by torch's autograd, so it is
eager's, with `detach`, custom backward functions and all.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array
from jax.custom_derivatives import SymbolicZero
from torch import Tensor, nn

from dynamo_xla.api import uncompiled
from dynamo_xla.bridge.pure_graphs import PureGraph
from dynamo_xla.dtypes import TO_TORCH, numpy_copy
from dynamo_xla.frontend.recording import attributes_restored
from dynamo_xla.lowering.expansion import TensorSpec

States = dict[str, Array]
_MAX_SIGNATURES = 64


def extract_jax(module: nn.Module) -> tuple[States, Callable[..., Any]]:
    """Return a module's weights as JAX arrays, and a pure function of them.

    The function is `fn(states, args, kwargs=None, *, key=None, return_states=False)`. It works
    under `jax.jit`, `grad` and `vmap`, and on sharded arrays.
    """
    if not isinstance(module := uncompiled(module), nn.Module):
        raise TypeError(f"extract_jax takes an nn.Module, not {type(module).__name__}.")
    first_names = {id(x): name for name, x in reversed(module.state_dict(keep_vars=True).items())}
    tensors = {
        name: x
        for name, x in module.state_dict(keep_vars=True).items()
        if isinstance(x, Tensor) and first_names[id(x)] == name
    }
    dtypes = {name: x.dtype for name, x in tensors.items()}
    traced: Callable[..., _Traced] = functools.lru_cache(_MAX_SIGNATURES)(
        functools.partial(_Traced, module, dtypes)
    )

    def fn(
        states: Mapping[str, Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any] | None = None,
        *,
        key: Array | None = None,
        return_states: bool = False,
    ) -> Any:
        if states.keys() != dtypes.keys():
            raise ValueError(
                f"The states differ from the module's in {min(states.keys() ^ dtypes.keys())}."
            )
        if not isinstance(args, tuple | list):
            raise TypeError("The module's arguments come as a tuple: fn(states, (x,)).")
        leaves, structure = jax.tree.flatten((tuple(args), dict(kwargs or {})))
        arrays = [jnp.asarray(x) for x in (*map(states.get, dtypes), *filter(_is_array, leaves))]
        call = traced(
            tuple(TensorSpec(x.shape, _dtype_in_torch(x)) for x in arrays),
            structure,
            tuple(... if _is_array(x) else (type(x), x) for x in leaves),
            (jax.config.jax_enable_x64, *(part.training for part in module.modules())),  # type: ignore[attr-defined]
        )
        outputs, buffers = call(arrays, key)
        return (outputs, {**states, **buffers}) if return_states else outputs

    return {name: jnp.asarray(numpy_copy(x)) for name, x in tensors.items()}, fn


def _is_array(leaf: Any) -> bool:
    if isinstance(leaf, Tensor):
        raise TypeError("The function takes JAX or NumPy arrays. Convert the tensor with .numpy().")
    return isinstance(leaf, Array | np.ndarray)


def _dtype_in_torch(x: Array) -> torch.dtype:
    """JAX's default integer stands for torch's, which labels and indices must have."""
    return torch.int64 if x.dtype == jax.dtypes.canonicalize_dtype(int) else TO_TORCH[x.dtype]


class _Traced:
    """The module for one signature, as a function of its states and then its arrays."""

    #: The structure of its outputs, which tracing finds.
    _results: Any

    def __init__(
        self,
        module: nn.Module,
        names: Mapping[str, Any],
        specs: Sequence[TensorSpec],
        structure: Any,
        leaves: Sequence[Any],
        _modes: Any,
    ) -> None:
        self._module, self._names, self._specs = module, [*names], specs
        self._structure, self._leaves = structure, leaves
        self._buffers = [name for name, _ in module.named_buffers() if name in names]
        self._forward = PureGraph(self._run, specs)
        self._backward = functools.cache(self._trace_backward)
        self._function = jax.custom_vjp(lambda words, *arrays: self._forward(arrays, words))
        self._function.defvjp(self._save, self._pull_back, symbolic_zeros=True)

    def __call__(self, arrays: Sequence[Array], key: Array | None) -> tuple[Any, States]:
        words = None
        if draws := self._forward.draws:
            if key is None:
                raise ValueError(
                    "The module draws random numbers. Pass key=jax.random.key(...), or call "
                    "module.eval()."
                )
            words = jax.random.bits(key, (draws, 2), np.uint32)
        results, count = self._function(words, *arrays), self._results.num_leaves
        buffers = dict(zip(self._buffers, results[count:], strict=True))
        return jax.tree.unflatten(self._results, results[:count]), buffers

    def _run(self, *tensors: Tensor) -> list[Tensor]:
        """The outputs, and then the buffers' new values."""
        states = dict(zip(self._names, tensors, strict=False))
        states |= {name: states[name].clone() for name in self._buffers}
        rest = (x.clone() for x in tensors[len(states) :])  # the module may write to them too
        args, kwargs = jax.tree.unflatten(
            self._structure, [next(rest) if x is ... else x[1] for x in self._leaves]
        )
        with attributes_restored(self._module):
            outputs = torch.func.functional_call(self._module, states, args, kwargs)
        leaves, self._results = jax.tree.flatten(_plain(outputs))
        return [*leaves, *(states[name] for name in self._buffers)]

    def _save(self, words: Any, *arrays: Any) -> tuple[Any, Any]:
        words, values = words and words.value, [x.value for x in arrays]
        # A residual's structure is static, and so can say which gradients are wanted.
        marks = [() if x.perturbed else None for x in arrays]
        return self._forward(values, words), (words, values, marks)

    def _pull_back(self, saved: Any, grads: Sequence[Any]) -> tuple[Any, ...]:
        words, arrays, marks = saved
        fixed = {self._names.index(name) for name in self._buffers}
        wanted = tuple(
            at
            for at, x in enumerate(marks)
            if x is not None and at not in fixed and _is_inexact(arrays[at])
        )
        used = tuple(
            at for at, x in enumerate(grads) if not isinstance(x, SymbolicZero) and _is_inexact(x)
        )
        found: dict[int, Array] = {}
        if wanted and used:  # torch's gradient of a complex number is the conjugate of JAX's
            results = self._backward(wanted, used)(
                [*arrays, *(jnp.conj(grads[at]) for at in used)], words
            )
            found = {
                at: _sharded_like(jnp.conj(x), arrays[at])
                for at, x in zip(wanted, results, strict=True)
            }
        return None, *(found.get(at) for at in range(len(arrays)))

    def _trace_backward(self, wanted: Sequence[int], used: Sequence[int]) -> PureGraph:
        def run(*tensors: Tensor) -> Sequence[Tensor]:
            given, grads = tensors[: len(self._specs)], tensors[len(self._specs) :]
            inputs = [x.detach().requires_grad_(at in wanted) for at, x in enumerate(given)]
            with torch.enable_grad():
                results = self._run(*inputs)
            pairs = [
                (results[at], grad)
                for at, grad in zip(used, grads, strict=True)
                if results[at].requires_grad
            ]
            sources = [inputs[at] for at in wanted]
            if not pairs:
                return [*map(torch.zeros_like, sources)]
            outputs, grads = zip(*pairs, strict=True)
            return torch.autograd.grad(outputs, sources, grads, materialize_grads=True)

        graph = PureGraph(run, [*self._specs, *(self._forward.results[at] for at in used)])
        if graph.draws != self._forward.draws:
            raise ValueError(
                "The backward pass draws random numbers anew. Use jax.checkpoint in place of "
                "torch's checkpointing."
            )
        return graph


def _sharded_like(grad: Array, x: Array) -> Array:
    sharding = jax.typeof(x).sharding
    return jax.sharding.reshard(grad, sharding) if sharding.mesh.explicit_axes else grad


def _is_inexact(x: Any) -> bool:
    return jnp.issubdtype(x.dtype, jnp.inexact)


def _plain(outputs: Any) -> Any:
    """Tensors in tuples, lists and dicts. Anything else, such as a KV cache, becomes None."""
    if isinstance(outputs, Mapping):
        return {name: _plain(value) for name, value in outputs.items()}
    if isinstance(outputs, tuple | list):
        items = map(_plain, outputs)
        if hasattr(outputs, "_fields"):
            return type(outputs)(*items)
        return [*items] if isinstance(outputs, list) else tuple(items)
    return outputs if isinstance(outputs, Tensor) else None
