"""Compiling a module's `forward` in place, so that it stays an ordinary module."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from dynamo_xla import api
from dynamo_xla.compat import capturing, modes
from dynamo_xla.frontend.options import Options
from dynamo_xla.frontend.tracer import DynamicHints
from dynamo_xla.user_code import positional_names

Run = Callable[[Sequence[Any], Mapping[str, Any]], Any]
_TEXTS = ("input_ids", "inputs_embeds", "decoder_input_ids")
#: One row or several, a prompt or a token, with a mask or without: each is a graph to Dynamo.
_GRAPHS = 64


@dataclasses.dataclass(frozen=True)
class Wrapping:
    options: Options
    name: str | None = None
    limit: int | None = None
    #: Patterns for Dynamo's names of ints that are symbolic from the first trace on.
    symbolic: tuple[str, ...] = ()
    #: By argument name or dict key: the dimensions that change, each with its buckets.
    buckets_by_input: Mapping[str, Mapping[int, Sequence[int]]] = dataclasses.field(
        default_factory=dict
    )

    def applied_to(self, plain: Any, module: nn.Module | None, ready: Any = None) -> Run:
        """Compile `plain`. `ready` is what `torch.compile` has already made of `plain`."""
        name = self.name or (None if module is None else type(module).__name__)
        hints = DynamicHints(self.symbolic, _GRAPHS)
        inner = api.CompiledFunction(plain, self.options, name, self.limit, hints)
        if self.buckets_by_input:
            return functools.partial(self._with_named_dims, inner, positional_names(plain))
        run = inner.call if ready is None else lambda args, kwargs: ready(*args, **kwargs)
        return functools.partial(_with_symbolic_text, run, positional_names(plain))

    def _with_named_dims(
        self, inner: api.CompiledFunction, names: Sequence[str], args: Any, kwargs: Any
    ) -> Any:
        """Make the named dimensions symbolic. The first call shows what a negative one means."""
        buckets: dict[int, list[int]] = {}

        def marked(name: Any, value: Any) -> Any:
            if type(value) is dict:
                return {key: marked(key, item) for key, item in value.items()}
            if not (isinstance(value, Tensor) and name in self.buckets_by_input):
                return value
            alias = _alias(value)
            for dim, sizes in self.buckets_by_input[name].items():
                buckets.setdefault(dim := range(value.dim())[dim], []).extend(sizes)
                capturing.prefer_dynamic(alias, dim)
            return alias

        args = [*map(marked, itertools.chain(names, itertools.repeat(None)), args)]
        kwargs = marked(None, dict(kwargs))
        if not buckets:
            named = ", ".join(self.buckets_by_input)
            raise ValueError(f"None of {named} is among the inputs. Check `dims`.")
        if not inner.history.calls:
            inner.options = dataclasses.replace(inner.options, buckets=buckets)
        return inner.call(args, kwargs)


def _alias(tensor: Tensor) -> Tensor:
    """Another tensor object for the same data, so that Dynamo's marks stay off the user's."""
    return tensor.view_as(tensor) if tensor.requires_grad else tensor.detach()


def _unsliced(value: Any) -> Any:
    """A column of tokens or positions without the strides of its text, on which Dynamo guards."""
    is_column = type(value) is Tensor and value.shape[1:] == (1,) and not value.is_floating_point()
    return (
        value.new_empty(value.shape).copy_(value)
        if is_column and value.stride() != (1, 1)
        else value
    )


def _with_symbolic_text(
    run: Run, names: Sequence[str], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Any:
    """Mark the batch and length as dynamic.

    Dynamo would wait for a second size, and trace again.
    """
    given = {**dict(zip(names, args, strict=False)), **kwargs}
    texts = [x for name in _TEXTS if isinstance(x := given.get(name), Tensor) and x.dim() > 1]
    if all(text.shape[1] == 1 for text in texts):
        return run([*map(_unsliced, args)], {key: _unsliced(x) for key, x in kwargs.items()})
    rows, lengths = len(texts[0]), {text.shape[1] for text in texts}

    def marked(value: Any) -> Any:
        if type(value) is not Tensor:
            return value
        alias = _alias(value)
        for dim, size in enumerate(value.shape):
            is_length = size in lengths or (value.dim() == 2 and not value.is_floating_point())
            if size > 1 and (is_length if dim else size == rows):
                capturing.prefer_dynamic(alias, dim)
        return alias

    def all_marked(value: Any) -> Any:
        is_plain = type(value) is dict  # masks come by the kind of layer
        return {key: marked(item) for key, item in value.items()} if is_plain else marked(value)

    return run([*map(all_marked, args)], {key: all_marked(x) for key, x in kwargs.items()})


class InPlace:
    """Stands in for a method of one module. A copy or a pickle of the module gets its own."""

    def __init__(self, module: nn.Module, name: str, earlier: Any) -> None:
        """`earlier` is what the module had under that name in place of its class's method."""
        self.module, self.earlier = module, earlier
        self.plain = earlier or getattr(type(module), name).__get__(module)
        functools.update_wrapper(self, self.plain, updated=())  # type: ignore[arg-type]


class CompiledForward(InPlace):
    def __init__(self, module: nn.Module, earlier: Any, wrapping: Wrapping) -> None:
        super().__init__(module, "forward", earlier)
        self.wrapping, self.calls = wrapping, 0
        self._run, self._xla_plain = wrapping.applied_to(self.plain, module), self.plain
        self.__code__ = getattr(self.plain, "__code__", None)  # torch.export reads it

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if modes.is_being_traced():
            return self.plain(*args, **kwargs)
        self.calls += 1
        return self._run(args, kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return CompiledForward, (self.module, self.earlier, self.wrapping)


def own_method(module: nn.Module, name: str) -> Any:
    """What stands in for the class's method, without any wrapper of this package or of torch."""
    own = vars(module).get(name)
    own = own.earlier if isinstance(own, InPlace) else own and api.uncompiled(own)
    return None if getattr(own, "__func__", None) is getattr(type(module), name) else own


def compile_in_place(module: nn.Module, wrapping: Wrapping) -> None:
    module.forward = CompiledForward(module, own_method(module, "forward"), wrapping)


def under_peft(model: Any) -> Any:
    """The model inside a peft wrapper, which peft's `generate` calls directly."""
    return model.get_base_model() if hasattr(type(model), "get_base_model") else model
