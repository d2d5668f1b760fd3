"""The backend's options."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax

from dynamo_xla.graph.bucketing import BucketSizes

#: torch's own modes. They tune Inductor; here the default path is already the tuned one.
_MODES = ("default", "lite", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")


@dataclasses.dataclass(frozen=True)
class Options:
    full_graph: bool = False
    freeze: bool = False
    buckets: bool | Sequence[int] | Mapping[int, Sequence[int]] = True
    device: str | None = None
    mesh: jax.sharding.Mesh | None = None
    in_specs: Mapping[str, jax.sharding.PartitionSpec] | None = None
    param_specs: Mapping[str, jax.sharding.PartitionSpec] | None = None
    resident: bool = False
    kernels: bool = True

    @classmethod
    def parse(cls, options: Mapping[str, Any] | None, mode: str | None = None) -> "Options":
        if mode is not None and mode not in _MODES:
            raise ValueError(f"Unknown mode {mode!r}. The modes are: {', '.join(_MODES)}.")
        known = [field.name for field in dataclasses.fields(cls)]
        if unknown := [repr(name) for name in options or {} if name not in known]:
            raise ValueError(
                f"Unknown option {', '.join(unknown)} for the xla backend. "
                f"The options are: {', '.join(known)}."
            )
        return cls(**(options or {}))

    def __post_init__(self) -> None:
        self._require("full_graph", bool, "True or False")
        self._require("freeze", bool, "True or False")
        self._require("resident", bool, "True or False")
        self._require("kernels", bool, "True or False")
        BucketSizes.parse(self.buckets)
        self._require("device", str | None, "a platform's name, such as 'cpu', 'cuda' or 'tpu'")
        self._require("mesh", jax.sharding.Mesh | None, "a jax.sharding.Mesh")
        for name in ("in_specs", "param_specs"):
            self._require(name, Mapping | None, "a dict from name patterns to PartitionSpecs")
            for pattern, spec in (getattr(self, name) or {}).items():
                if not isinstance(spec, jax.sharding.PartitionSpec):
                    raise TypeError(f"{name}[{pattern!r}] must be a jax.sharding.PartitionSpec.")
                if self.mesh is None:
                    raise ValueError(f"Option {name} needs the option mesh as well.")
        if self.resident and self.mesh is None and self.device is None:
            raise ValueError(
                "Option resident keeps state on a device. Give mesh or device as well."
            )
        if self.mesh is not None and self.device is not None:
            raise ValueError("A mesh already names its devices. Leave out the option device.")

    def _require(self, name: str, kind: Any, expected: str) -> None:
        if not isinstance(getattr(self, name), kind):
            raise TypeError(f"Option {name} must be {expected}, not {getattr(self, name)!r}.")
