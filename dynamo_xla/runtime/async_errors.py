"""Failures of data checks on a GPU. Reading one would make the host wait, so it is read later.

It is always read before its results can reach the weights through the backward pass or an
optimizer's step. The next launch need not wait for it: one that updates tensors takes the failure
code along, and updates nothing if that is set.
"""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax

from dynamo_xla.compat import dynamo, modes, optimizers, pytree


@dataclass
class _Unread:
    failure: jax.Array
    #: Waits for the execution, and gives what eager would have raised, if anything.
    error: Callable[[jax.Array], Exception | None]
    #: Take back what the host has done in the belief that all went well.
    undo: list[Callable[[], None]] = field(default_factory=list)


class _Mailbox:
    """One thread's unread failure codes, the oldest first. There are at most two."""

    def __init__(self) -> None:
        self.unread: list[_Unread] = []

    def raise_unread(self, *_: Any, leaving: int = 0) -> None:
        while len(self.unread) > leaving:
            first = self.unread.pop(0)
            if (error := first.error(first.failure)) is not None:
                void, self.unread = [first, *self.unread], []
                for undo in (undo for call in void for undo in call.undo):
                    undo()
                error.add_note(
                    "An earlier call on the GPU met this. No call since has updated anything."
                )
                raise error


class _OfThread(threading.local):
    def __init__(self) -> None:
        self.mailbox = _Mailbox()


_of_thread = _OfThread()


def read_later(failure: jax.Array, error: Callable[[jax.Array], Exception | None]) -> None:
    optimizers.before_every_eager_step(_before_a_step)
    failure.copy_to_host_async()
    _of_thread.mailbox.unread.append(_Unread(failure, error))


def still_running(is_running_here: Callable[[jax.Array], bool]) -> jax.Array | None:
    """Read all failure codes, but return the last one instead if its execution is still running."""
    mailbox = _of_thread.mailbox
    mailbox.raise_unread(leaving=1)
    if mailbox.unread and is_running_here(failure := mailbox.unread[0].failure):
        return failure
    mailbox.raise_unread()
    return None


def _before_a_step(*_: Any) -> None:
    if not modes.is_being_traced():
        raise_unread()


def if_it_has_failed(undo: Callable[[], None]) -> None:
    """Call `undo` if this thread's last execution turns out to have failed."""
    if unread := _of_thread.mailbox.unread:
        unread[-1].undo.append(undo)


def raise_unread() -> None:
    _of_thread.mailbox.raise_unread()


def read_before_backward(forward: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a forward graph. Autograd runs a GPU's backward graph on a thread of its own."""

    def run(*args: Any) -> Any:
        results, mailbox = forward(*args), _of_thread.mailbox
        if mailbox.unread:
            for node in {getattr(x, "grad_fn", None) for x in pytree.tree_leaves(results)} - {None}:
                node.register_prehook(mailbox.raise_unread)  # type: ignore[union-attr]
        return results

    return dynamo.untraced(run)


def read_at_once(backward: Callable[[list[Any]], Any]) -> Callable[[list[Any]], Any]:
    """Wrap a backward graph. Nobody would read what it leaves on autograd's thread."""

    def run(args: list[Any]) -> Any:
        gradients = backward(args)
        raise_unread()
        return gradients

    return run
