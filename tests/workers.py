"""Running many cases in forked workers, so that a crash or a hang costs one case."""

import gc
import multiprocessing
import multiprocessing.connection
import time
from collections import deque

from tests import hardware

_SECONDS_PER_CASE, _POLL_SECONDS = 300, 5


class _Worker:
    def __init__(self, function, cases, start):
        context = multiprocessing.get_context("fork")
        self.cases, (self.pipe, theirs) = deque(cases), context.Pipe(duplex=False)

        def work():
            start()
            for case in cases:
                theirs.send(function(case))

        self.process = context.Process(target=work, daemon=True)
        self.process.start()
        theirs.close()
        self.seconds_left = _SECONDS_PER_CASE

    def result(self):
        """Of its first case. None if that has crashed or hung."""
        self.seconds_left = _SECONDS_PER_CASE
        try:
            return self.pipe.recv() if self.pipe.poll() else None
        except EOFError:
            return None


def in_forks(function, cases, jobs=1, start=lambda: None, cases_per_worker=150):
    """Yields each case with its result. This process must not have started XLA."""
    if hardware.device != "cpu":  # CUDA does not survive a fork
        start()
        yield from ((case, function(case)) for case in cases)
        return
    todo, running = deque(cases), []
    gc.freeze()  # or every full collection in a worker walks all of torch
    while todo or running:
        while todo and len(running) < jobs:
            count = min(cases_per_worker, -(-len(todo) // (jobs - len(running))))
            running.append(_Worker(function, [todo.popleft() for _ in range(count)], start))
        started = time.monotonic()
        ready = multiprocessing.connection.wait([w.pipe for w in running], _POLL_SECONDS)
        for worker in running:  # a run that was suspended has not hung
            worker.seconds_left -= min(time.monotonic() - started, _POLL_SECONDS)
        for worker in [w for w in running if w.pipe in ready or w.seconds_left < 0]:
            result = worker.result()
            yield worker.cases.popleft(), result
            if result is None or not worker.cases:
                todo.extendleft(reversed(worker.cases))
                worker.process.kill()
                worker.process.join()
                running.remove(worker)
