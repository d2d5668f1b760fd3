"""A graph's inputs as the user knows them."""

from dataclasses import dataclass

from dynamo_xla.compat import dynamo_messages


@dataclass(frozen=True)
class Input:
    name: str
    is_weight: bool = False

    @classmethod
    def from_expression(cls, expression: str, is_parameter: bool) -> "Input":
        """From the Python expression that Dynamo reached it by."""
        name = dynamo_messages.weight_name(expression)
        return cls(name, True) if name else cls(dynamo_messages.readable(expression), is_parameter)
