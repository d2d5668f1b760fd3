"""What one platform does differently from the portable rules."""

from collections.abc import Callable, Mapping, MutableMapping
from dataclasses import dataclass, field
from typing import Any

from torch.fx import Node

from dynamo_xla.compat.precision import Precision
from dynamo_xla.lowering import registry
from dynamo_xla.lowering.registry import Function

#: Round 16-bit intermediates where eager does.
EXACT_EVERYWHERE = {"xla_allow_excess_precision": False}


@dataclass(eq=False)
class Target:
    name: str
    #: XLA's options for speed. One that this jaxlib refuses is left out, with a warning.
    tuning_options: Mapping[str, Any] = field(default_factory=dict)
    #: XLA's options that keep results right. If this jaxlib refuses one, nothing is compiled.
    exact_options: Mapping[str, Any] = field(default_factory=EXACT_EVERYWHERE.copy)
    #: Reads torch's TF32 switches, if float32 work loses bits here where they allow that.
    precision: Callable[[], Precision] | None = None
    #: By op or by building block: what runs here in place of the portable function.
    replacements: MutableMapping[Any, Callable[..., Any]] = field(default_factory=dict)
    #: Why this platform cannot run a node that has a rule, or None if it can.
    refuses: Callable[[Node], str | None] = lambda node: None
    #: If not, a graph with no refused node computes its scalars in float32.
    has_float64: bool = True
    #: Each may rewrite a StableHLO module in place, and return other options to compile it with.
    module_passes: list[Callable[[Any], dict[str, Any] | None]] = field(default_factory=list)
    #: Each reads XLA's optimised HLO, and may return other options to compile it again with.
    reviews: list[Callable[[str], dict[str, Any] | None]] = field(default_factory=list)

    @property
    def compiler_options(self) -> dict[str, Any]:
        return {**self.exact_options, **self.tuning_options}

    def lowers(self, *ops: Any) -> Callable[[Function], Function]:
        """Register this platform's rule. It takes whatever the op's portable rule takes."""
        overloads = registry.overloads(ops)
        if missing := [op for op in overloads if registry.rule_for(op) is None]:
            raise ValueError(f"{missing[0]} needs a portable rule first")
        return self.replaces(*overloads)

    def replaces(self, *portable: Any) -> Callable[[Function], Function]:
        """Register this platform's form of a `context.building_block`."""

        def register(function: Function) -> Function:
            for each in portable:
                if self.replacements.setdefault(each, function) is not function:
                    raise ValueError(f"{each} already has a rule for {self.name}")
            return function

        return register
