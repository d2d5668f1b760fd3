"""Where a graph runs."""

from typing import Any, Protocol

from dynamo_xla.runtime import executor as executors
from dynamo_xla.runtime.executable import Executable, Source
from dynamo_xla.runtime.executor import Executor
from dynamo_xla.runtime.launcher import Launcher


class AnyLauncher(Protocol):
    executable: Executable
    last_used: int

    def __call__(self, tensors: Any, scalars: Any) -> list[Any]: ...


class Placement:
    """CPU tensors on the CPU. Subclasses place a graph elsewhere."""

    @property
    def executor(self) -> Executor:
        return executors.for_device(None)

    def lower(self, source: Source) -> Any:
        return self.executor.lower(source)

    def launcher(self, source: Source) -> AnyLauncher:
        return Launcher(self.executor, self.executor.compile(source), source.signature)
