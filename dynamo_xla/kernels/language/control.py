"""Loops, branches and parallel tasks."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from dynamo_xla.kernels.language.emitter import INT32, INT64, VOID, emitter, lanes, target
from dynamo_xla.kernels.language.functions import minimum, where
from dynamo_xla.kernels.language.memory import Pointer, Tail
from dynamo_xla.kernels.language.values import Value, Variable, as_value, iota

#: After so many turns of waiting, the thread that is waited for may need this core.
_SPINS = 2000


@contextlib.contextmanager
def when(condition: Any) -> Iterator[None]:
    with emitter().if_then(as_value(condition).llvm):
        yield


@contextlib.contextmanager
def while_(condition: Callable[[], Value], turns: int | None = None) -> Iterator[None]:
    emit = emitter()
    test, body, end = (emit.append_basic_block() for _ in range(3))
    emit.branch(test)
    emit.position_at_end(test)
    branch = emit.cbranch(condition().llvm, body, end)
    if turns is not None:
        branch.set_weights([turns, 1])
    emit.position_at_end(body)
    yield
    emit.branch(test)
    emit.position_at_end(end)


def loop(*bounds: Any, turns: int | None = None) -> Iterator[Value]:
    """`range` at run time. The body of the `for` is emitted once.

    `turns` is how often it usually runs, which tells LLVM whose values deserve the registers.
    """
    start, stop, step = {1: (0, *bounds, 1), 2: (*bounds, 1), 3: bounds}[len(bounds)]
    index = Variable(start)
    with while_(lambda: index < stop, turns):
        yield index.get()
        index.set(index + step)


def vectors(count: Any) -> Iterator[tuple[Value, Tail]]:
    """Loop over `count` elements, a vector at a time. The body is emitted again for the tail."""
    whole = as_value(count) // lanes() * lanes()
    for start in loop(0, whole, lanes()):
        yield start, None
    with when(whole < count):
        yield whole, iota() < count - whole


def count_on(*digits: tuple[Variable, Any]) -> None:
    """Add one to a number whose digits come lowest first, each with its base."""
    carry: Any = 1
    for digit, base in digits:
        digit.set(digit + carry)
        if base is not None:
            carry = where(digit == base, 1, 0)
            digit.set(digit - carry * base)


def atomic_add(counter: Pointer, amount: Any) -> Value:
    """Add to an int64 that threads share, and return what it held before."""
    return Value(emitter().atomic_rmw("add", counter.llvm, as_value(amount).llvm, "acq_rel"))


def wait_until(counter: Pointer, is_reached: Callable[[Value], Value]) -> None:
    emit, turns = emitter(), Variable(0)
    with while_(
        lambda: ~is_reached(Value(emit.load_atomic(counter.llvm, "acquire", 8, typ=INT64)))
    ):
        turns.set(turns + 1)
        if target().machine == "x86_64":
            emit.external("llvm.x86.sse2.pause", VOID)
        with when(turns > _SPINS):
            emit.external("sched_yield", INT32)


class TaskQueue:
    """One thread's view of a kernel's tasks, which are numbered through all its `tasks` loops."""

    def __init__(self, claimed: Pointer, finished: Pointer, threads: Value) -> None:
        self._claimed, self._finished, self._threads = claimed, finished, threads
        self._ticket, self._first = Variable(atomic_add(claimed, 1)), as_value(0)

    def take(self, count: Any) -> Iterator[Value]:
        first, end = self._first, self._first + count
        with while_(lambda: self._ticket < end):
            wait_until(self._finished, lambda finished: finished >= first)
            yield self._ticket - first
            atomic_add(self._finished, 1)
            self._ticket.set(atomic_add(self._claimed, 1))
        self._first = end

    def likely_next(self) -> Value:
        return self._ticket - self._first + self._threads


def tasks(*counts: Any) -> Iterator[list[Value]]:
    """A parallel loop over a grid. It starts once all tasks of the loops before it have ended.

    Every thread runs what is outside these loops, so that must write to no shared memory.
    """
    for number in emitter().queue.take(math.prod(counts)):
        yield _unravel(number, counts)


def likely_next_task(*counts: Any) -> list[Value]:
    """Inside `tasks(*counts)`, the task that this thread takes next if all threads keep pace.

    It is only a guess, for prefetching, and the last task where there is no next one.
    """
    return _unravel(minimum(emitter().queue.likely_next(), math.prod(counts) - 1), counts)


def _unravel(number: Value, counts: Sequence[Any]) -> list[Value]:
    indices = []
    for count in counts[:0:-1]:
        indices.append(number % count)
        number = number // count
    return [number, *reversed(indices)]
