"""A function of tensors as a function of arrays that the user's own JAX can transform."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import PartitionSpec
from torch import Tensor

from dynamo_xla.compat import dynamo, graphs, jaxprs, narrowing, pjrt
from dynamo_xla.dtypes import TO_NUMPY
from dynamo_xla.errors import GraphBreakError
from dynamo_xla.layout import Layout
from dynamo_xla.lowering import nodes, support
from dynamo_xla.lowering.expansion import TensorSpec
from dynamo_xla.lowering.passes import normalise
from dynamo_xla.lowering.program import Program
from dynamo_xla.lowering.targets import PORTABLE


class PureGraph:
    def __init__(
        self, function: Callable[..., Sequence[Tensor]], inputs: Sequence[TensorSpec]
    ) -> None:
        try:
            with dynamo.marked_as_compiling():  # libraries then skip their shortcuts that read data
                graph = graphs.functional_graph(function, inputs)
        except dynamo.UNTRACEABLE as error:
            raise GraphBreakError(
                f"A JAX function cannot depend on the values of its tensors, but does: {error}"
            ) from error
        normalise(graph)
        if reason := support.graph_refusal(graph):
            raise GraphBreakError(f"A JAX function cannot fall back to eager, but {reason}.")
        #: How many random ops it has. Each takes two words of random bits.
        self.draws = len(support.random_ops(graph))
        self.results = [
            TensorSpec(tuple(x.shape), x.dtype) for x in nodes.example(graph.output_node().args[0])
        ]
        given, returned = (
            [Layout.contiguous(x.dtype, x.shape) for x in each] for each in (inputs, self.results)
        )
        program = Program(graph, given, (), (), returned, PORTABLE, partitioned=True, exported=True)

        def run(words: Array, *arrays: Array) -> Sequence[Array]:
            seeds = [jax.lax.bitcast_convert_type(words, np.uint64)] * bool(self.draws)
            results = program(*arrays, *seeds)
            if not results.checks:
                return results.arrays
            *outputs, failure = results.arrays  # a pure function cannot raise
            return [
                jnp.where(failure[0] == 0, x, jnp.nan)
                if jnp.issubdtype(x.dtype, jnp.inexact)
                else x
                for x in outputs
            ]

        types = [((self.draws, 2), np.uint32), *((x.shape, TO_NUMPY[x.dtype]) for x in inputs)]
        has_x64 = jax.config.jax_enable_x64  # type: ignore[attr-defined]
        with pjrt.own_jax_settings(), pjrt.outside_traces():
            traced = jax.make_jaxpr(run)(*(jax.ShapeDtypeStruct(*each) for each in types))
        self._traced = traced if has_x64 else narrowing.narrowed(traced, narrowing.NUMBERS)

    def __call__(self, arrays: Sequence[Array], words: Array | None) -> list[Array]:
        given = np.zeros((0, 2), np.uint32) if words is None else words, *arrays
        meshes = (jax.typeof(x).sharding.mesh for x in given)
        if (mesh := next((x for x in meshes if x.explicit_axes), None)) is None:
            return self._run(*given)
        # Rules say nothing of shardings, so XLA is left to propagate them.
        with jax.sharding.use_abstract_mesh(mesh):
            return jax.sharding.auto_axes(self._run, out_sharding=PartitionSpec())(*given)

    def _run(self, *arrays: Any) -> list[Array]:
        with jax.enable_x64(True):  # for the bits of random numbers
            return jaxprs.as_function(self._traced)(*arrays)
