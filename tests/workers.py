"""Running many cases in forked workers, so that a crash or a hang costs one case."""

import multiprocessing
import multiprocessing.connection
import time
from collections import deque

_CASES_PER_WORKER = 150
_SECONDS_PER_CASE = 300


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
        self.deadline = time.monotonic() + _SECONDS_PER_CASE

    def result(self):
        """Of its first case. None if that has crashed or hung."""
        self.deadline = time.monotonic() + _SECONDS_PER_CASE
        try:
            return self.pipe.recv() if self.pipe.poll() else None
        except EOFError:
            return None


def in_forks(function, cases, jobs=1, start=lambda: None):
    """Yields each case with its result. This process must not have started XLA."""
    todo, running = deque(cases), []
    while todo or running:
        while todo and len(running) < jobs:
            count = min(_CASES_PER_WORKER, -(-len(todo) // (jobs - len(running))))
            running.append(_Worker(function, [todo.popleft() for _ in range(count)], start))
        ready = multiprocessing.connection.wait([worker.pipe for worker in running], timeout=5)
        for worker in [w for w in running if w.pipe in ready or time.monotonic() > w.deadline]:
            result = worker.result()
            yield worker.cases.popleft(), result
            if result is None or not worker.cases:
                todo.extendleft(reversed(worker.cases))
                worker.process.kill()
                worker.process.join()
                running.remove(worker)
