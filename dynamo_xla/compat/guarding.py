"""Guards of our own on values that Dynamo passes on as constants, and does not look into."""

import functools
import threading
import types
from collections.abc import Callable
from typing import Any

import torch
from torch._dynamo.comptime import comptime
from torch._dynamo.guards import install_guard
from torch._dynamo.source import GlobalStateSource
from torch._dynamo.variables import (
    ConstantVariable,
    ConstDictVariable,
    ListVariable,
    NestedUserFunctionVariable,
    TupleVariable,
    UserDefinedObjectVariable,
    UserMethodVariable,
    VariableTracker,
)
from torch._dynamo.variables.tensor import SymNodeVariable

_REASON = "a JAX function, or what it reads, has changed"
#: On each thread: the value last given to `guard_on`, as a real object even while Dynamo traces.
last = threading.local()


def guard_on(value: Any, describe: Callable[[Any], Any]) -> None:
    """Put a value in `last`. Under Dynamo, trace again whenever `describe(value)` changes."""
    if torch.compiler.is_dynamo_compiling():
        comptime(_install)
    else:
        last.value, last.is_traced = value, False


def _install(context: Any) -> None:
    value, describe = (
        context.get_local(name)._i_will_not_complain_if_bc_breaks_VariableTracker()
        for name in ("value", "describe")
    )
    describe, tracer = (
        describe.as_python_constant(),
        context._i_will_not_complain_if_bc_breaks_InstructionTranslator(),
    )
    seen: set[int] = set()
    try:
        last.value = constant = _real(value, tracer.output.side_effects)
    except (NotImplementedError, RecursionError) as error:
        context.graph_break(f"A JAX function reads a value that is no constant: {error}")

    def guard_outside_parts(variable: Any) -> None:
        """A function that the traced code defines has no source, but what it closes over has."""
        if id(variable := variable.realize()) in seen:
            return
        seen.add(id(variable))
        if isinstance(variable, ConstantVariable):
            return
        if variable.source is not None:
            install_guard(variable.source.make_guard(guard_at_source))
            return
        for cell in getattr(getattr(variable, "closure", None), "items", ()):
            guard_outside_parts(tracer.output.side_effects.load_cell(cell))
        members = getattr(variable, "items", ())
        parts = [*members.values()] if isinstance(members, dict) else [*members]
        parts += [getattr(variable, name, None) for name in ("func", "obj", "im_self", "defaults")]
        parts += [*getattr(variable, "args", ()), *getattr(variable, "keywords", {}).values()]
        for part in parts:
            if isinstance(part, VariableTracker):
                guard_outside_parts(part)

    def guard_at_source(builder: Any, guard: Any) -> None:
        expected = describe(builder.get(guard))
        _add(builder.get_guard_manager(guard), lambda now: describe(now) == expected)

    def guard_on_globals(builder: Any, guard: Any) -> None:
        expected = describe(constant)
        _add(builder.guard_manager.root, lambda _: describe(constant) == expected)

    last.is_traced = True
    guard_outside_parts(value)
    install_guard(GlobalStateSource().make_guard(guard_on_globals))


def _real(variable: Any, effects: Any) -> Any:
    """What a variable stands for. Dynamo takes no object of the user's own class as a constant."""
    variable, real = variable.realize(), functools.partial(_real, effects=effects)
    if type(variable) in (TupleVariable, ListVariable):
        return variable.python_type()(map(real, variable.items))
    if type(variable) is ConstDictVariable:
        return {real(key.vt): real(value) for key, value in variable.items.items()}
    if isinstance(variable, SymNodeVariable):
        return variable.evaluate_expr()
    if isinstance(variable, UserMethodVariable):
        return types.MethodType(variable.fn, real(variable.self_args()[0]))
    if isinstance(variable, NestedUserFunctionVariable):
        cells = getattr(variable.closure, "items", ())
        function = types.FunctionType(
            real(variable.code),
            variable.f_globals,
            argdefs=real(variable.defaults) if variable.defaults else None,
            closure=tuple(types.CellType(real(effects.load_cell(cell))) for cell in cells),
        )
        function.__kwdefaults__ = real(variable.kwdefaults) if variable.kwdefaults else None
        return function
    if isinstance(variable, UserDefinedObjectVariable) and variable.source is not None:
        if variable.value in effects and effects.is_modified(variable):
            raise NotImplementedError("the traced code has changed it")
        return variable.value
    return variable.as_python_constant()


def _add(manager: Any, holds: Callable[[Any], bool]) -> None:
    manager.add_lambda_guard(holds, [_REASON], None)
