"""Failures of data checks on a GPU. Reading one would make the host wait, so it is read later.

It is always read before its results can reach the weights: by the next launch, by the backward
pass, or by an optimizer's step.
"""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from dynamo_xla.compat import dynamo, modes, optimizers, pytree


@dataclass
class _Unread:
    #: Waits for the execution, and gives what eager would have raised, if anything.
    error: Callable[[], Exception | None]
    #: Take back what the host has done in the belief that all went well.
    undo: list[Callable[[], None]] = field(default_factory=list)


class _Mailbox:
    """One thread's unread error. There is at most one, as each launch reads the last."""

    unread: _Unread | None = None

    def raise_unread(self, *_: Any) -> None:
        unread, self.unread = self.unread, None
        if unread is not None and (error := unread.error()) is not None:
            for undo in unread.undo:
                undo()
            error.add_note("An earlier call on the GPU met this. That call has updated nothing.")
            raise error


class _OfThread(threading.local):
    def __init__(self) -> None:
        self.mailbox = _Mailbox()


_of_thread = _OfThread()


def read_later(error: Callable[[], Exception | None]) -> None:
    optimizers.before_every_eager_step(_before_a_step)
    _of_thread.mailbox.unread = _Unread(error)


def _before_a_step(*_: Any) -> None:
    if not modes.is_being_traced():
        raise_unread()


def if_it_has_failed(undo: Callable[[], None]) -> None:
    """Call `undo` if this thread's last execution turns out to have failed."""
    if (unread := _of_thread.mailbox.unread) is not None:
        unread.undo.append(undo)


def raise_unread() -> None:
    _of_thread.mailbox.raise_unread()


def read_before_backward(forward: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a forward graph. Autograd runs a GPU's backward graph on a thread of its own."""

    def run(*args: Any) -> Any:
        results, mailbox = forward(*args), _of_thread.mailbox
        if mailbox.unread is not None:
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
