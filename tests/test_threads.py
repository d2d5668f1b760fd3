"""Other threads beside a compiled call: readers of its weights, and callers that start cold."""

import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch._dynamo.utils import counters

import dynamo_xla
from dynamo_xla.runtime.memory import deferred_free
from dynamo_xla.runtime.memory.deferred_free import host_memory
from tests.helpers import assert_close, on_xla, run_python, xla


@pytest.mark.slow
def test_a_thread_that_copies_weights_during_the_first_step_reads_live_memory():
    code = """
        import threading, torch, dynamo_xla

        @dynamo_xla.compile(full_graph=True)
        def step(model, optimizer):
            optimizer.zero_grad()
            model(torch.ones(2, 3000)).square().mean().backward()
            optimizer.step()

        def read(weight, done, wrong):
            with torch.no_grad():
                while not done.is_set():
                    wrong.append(bool(weight.clone().ne(0.5).any()))

        for _ in range(6):
            model, done, wrong = torch.nn.Linear(3000, 3000), threading.Event(), []
            torch.nn.init.constant_(model.weight, 0.5)
            address = model.weight.data_ptr()
            reader = threading.Thread(target=read, args=(model.weight, done, wrong))
            reader.start()
            step(model, torch.optim.SGD(model.parameters(), 0.0))
            done.set(), reader.join()
            assert wrong and not any(wrong) and model.weight.data_ptr() != address
    """
    run_python(code)


class Memory:
    pass


def retired():
    memory = Memory()
    host_memory.free_when_safe(memory, own_executions=0)
    return weakref.ref(memory)


def test_left_memory_waits_for_a_thread_in_a_call_but_not_for_an_idle_one(monkeypatch):
    monkeypatch.setattr(host_memory, "waiting", [])
    gate, entered, done = threading.Lock(), threading.Event(), threading.Event()

    def work():
        entered.set()
        gate.acquire()  # stands for a kernel: a call into C that has let go of the GIL
        done.wait()

    gate.acquire()
    worker = threading.Thread(target=work)
    worker.start()
    only_the_worker = deferred_free._other_threads
    monkeypatch.setattr(
        deferred_free, "_other_threads", lambda: {worker.ident: only_the_worker()[worker.ident]}
    )

    def wait_until_it_is_in(function):
        while deferred_free._other_threads()[worker.ident].f_code.co_name != function:
            done.wait(0.01)
        done.wait(0.05)

    try:
        entered.wait()
        wait_until_it_is_in("work")
        alive = retired()
        host_memory.release()
        assert alive() is not None
        gate.release()
        wait_until_it_is_in("wait")
        host_memory.release()
        assert alive() is None and retired()() is None
    finally:
        done.set()
        gate.locked() and gate.release()
        worker.join()


def call_together(functions, sizes):
    def loop(index):
        for turn in range(12):
            functions[index](torch.ones(sizes[(index + turn) % len(sizes)], 8))

    before = counters["stats"]["unique_graphs"]
    with on_xla(executions=12 * len(functions)), ThreadPoolExecutor(len(functions)) as pool:
        list(pool.map(loop, range(len(functions))))
    return counters["stats"]["unique_graphs"] - before


@pytest.mark.parametrize(
    "compile", [xla, dynamo_xla.compile, dynamo_xla.compile(full_graph=True)], ids=range(3)
)
def test_threads_that_start_cold_share_their_traces(compile):
    layer = nn.Linear(8, 2).requires_grad_(False)
    compiled = compile(lambda x: layer(x).relu())
    assert call_together([compiled] * 12, sizes=(1, 2, 3)) <= 3


def test_a_warm_function_runs_while_another_thread_is_in_aot_autograd():
    layer, x, results = nn.Linear(8, 2).requires_grad_(False), torch.ones(2, 8), []
    warm = xla(layer)
    warm(x)

    @torch.compiler.allow_in_graph
    def meanwhile(x):
        with ThreadPoolExecutor(1) as pool:
            results.append(pool.submit(lambda: warm(torch.ones(2, 8))).result())
        return x + 1

    with on_xla():
        xla(lambda x: meanwhile(x))(x)
    assert len(results) > 1  # Dynamo makes the first call, and AOTAutograd the rest
    assert_close(results, [layer(x)] * len(results))


def test_steps_on_two_threads_trace_once_each():
    def make_step():
        model = nn.Linear(8, 2)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)

        def step(x):
            optimizer.zero_grad()
            model(x).sum().backward()
            optimizer.step()

        return dynamo_xla.compile(step)

    assert call_together([make_step(), make_step()], sizes=(4,)) == 2


def test_each_wrapper_has_the_whole_recompile_limit():
    def double(x):
        return x * 2

    with on_xla(executions=12):
        for _ in range(12):
            assert_close(dynamo_xla.compile(double)(torch.ones(2)), torch.full((2,), 2.0))
