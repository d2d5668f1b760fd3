"""The passes that go around every rule on the CPU."""

import dataclasses
import functools
from typing import Any

from torch.fx import Node

from dynamo_xla.lowering import context, interpreter
from dynamo_xla.lowering.registry import Rule
from dynamo_xla.lowering.targets import simplifier
from dynamo_xla.lowering.targets.cpu import indexing, layout, reuse
from dynamo_xla.lowering.targets.cpu.target import CPU


@CPU.replaces(interpreter.apply_rule)
def apply_rule(node: Node, rule: Rule, args: Any, kwargs: Any) -> Any:
    if (total := indexing.added_in_place(node, args)) is not None:
        return total
    operands = simplifier.hidden_operands(node, rule, args)
    if rule.pointwise:
        function = functools.partial(rule.function, **kwargs)
        rule = dataclasses.replace(rule, function=lambda *xs: layout.pointwise(function, xs))
    unchanged = context.portable_form(interpreter.apply_rule)
    result = unchanged(node, rule, operands, {} if rule.pointwise else kwargs)
    result = reuse.stored_once(node, args, result, rule.pointwise)
    simplifier.remember(node, (*args, *kwargs.values()), result)
    return result
