"""Python's signal handlers, when a signal arrives during a compiled step."""

import io
import logging
import signal

import pytest
import torch

import dynamo_xla
from dynamo_xla.compat import pjrt
from dynamo_xla.compiling import compiler
from tests.helpers import assert_close
from tests.test_training_step import batch, plain, setup, state


@pytest.fixture(autouse=True)
def own_handlers():
    """A background job starts with SIGINT ignored."""
    numbers = signal.SIGINT, signal.SIGALRM
    before = [signal.signal(number, signal.default_int_handler) for number in numbers]
    yield
    signal.setitimer(signal.ITIMER_REAL, 0)
    for number, handler in zip(numbers, before, strict=True):
        signal.signal(number, handler)


def signal_within(monkeypatch, owner, name, number):
    original = getattr(owner, name)

    def signalled(*args):
        signal.raise_signal(number)
        return original(*args)

    monkeypatch.setattr(owner, name, signalled)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGALRM])
def test_an_exception_during_the_execution_leaves_wholly_new_state(monkeypatch, number):
    eager, ours, step = setup(), setup(), dynamo_xla.compile(plain, full_graph=True)
    signal_within(monkeypatch, pjrt.Runner, "run", number)
    with pytest.raises(KeyboardInterrupt):
        step(*ours, *batch(0))
    plain(*eager, *batch(0))
    assert_close(state(*ours), state(*eager))
    assert signal.getsignal(number) is signal.default_int_handler


def test_ctrl_c_does_not_wait_for_a_compile(monkeypatch):
    before, ours = setup(), setup()
    signal_within(monkeypatch, compiler, "_run_xla", signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        dynamo_xla.compile(plain)(*ours, *batch(0))
    assert dynamo_xla.metrics.snapshot().compiles == 0
    assert_close(state(*ours), state(*before))


def test_a_handler_that_logs_and_saves_is_never_traced_and_no_step_runs_twice():
    run, step, handled = setup(torch.optim.Adam), dynamo_xla.compile(plain), []

    def handler(number, frame):
        logging.getLogger("user").info("preempted")
        torch.save(run[0].state_dict(), io.BytesIO())
        handled.append(number)

    signal.signal(signal.SIGALRM, handler)
    step(*run, *(data := batch(0)))
    calls = 1
    for sent in range(1, 301):
        signal.setitimer(signal.ITIMER_REAL, 0.0002 + sent % 23 * 5e-5)
        while len(handled) < sent and calls < 100_000:
            step(*run, *data)
            calls += 1
    assert len(handled) == 300
    assert {int(each["step"]) for each in run[1].state.values()} == {calls}
    assert dynamo_xla.metrics.snapshot().executions == calls


@pytest.mark.slow
def test_every_interrupt_arrives():
    run, step, data = setup(torch.optim.Adam), dynamo_xla.compile(plain), batch(0)
    step(*run, *data)
    for sent in range(300):
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, 0.0002 + sent % 23 * 5e-5)
            for _ in range(2000):
                step(*run, *data)
        assert torch.is_grad_enabled() and "step" not in vars(run[1])
