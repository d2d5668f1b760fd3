"""A small language for vector kernels, embedded in Python.

Running a kernel's function computes nothing: it emits LLVM IR, much as tracing does in JAX. So
Python's own `for` and `if` act at compile time, and `loop`, `when` and `tasks` at run time.
"""

from dynamo_xla.kernels.language.control import (
    count_on,
    likely_next_task,
    loop,
    tasks,
    vectors,
    when,
    while_,
)
from dynamo_xla.kernels.language.emitter import interleaved, lanes, target
from dynamo_xla.kernels.language.functions import (
    any_lane,
    ceil_div,
    dot_pairs,
    erfc,
    exp,
    fma,
    lane_max,
    lane_sum,
    log,
    maximum,
    minimum,
    nearest_integer,
    permuted,
    short_exp,
    sqrt,
    transpose,
    unzip,
    where,
)
from dynamo_xla.kernels.language.integers import dot_quads
from dynamo_xla.kernels.language.memory import Pointer, Tail, local, rounded
from dynamo_xla.kernels.language.values import Value, Variable, iota, splat

__all__ = [
    "Pointer",
    "Tail",
    "Value",
    "Variable",
    "any_lane",
    "ceil_div",
    "count_on",
    "dot_pairs",
    "dot_quads",
    "erfc",
    "exp",
    "fma",
    "interleaved",
    "iota",
    "lane_max",
    "lane_sum",
    "lanes",
    "likely_next_task",
    "local",
    "log",
    "loop",
    "maximum",
    "minimum",
    "nearest_integer",
    "permuted",
    "rounded",
    "short_exp",
    "splat",
    "sqrt",
    "target",
    "tasks",
    "transpose",
    "unzip",
    "vectors",
    "when",
    "where",
    "while_",
]
