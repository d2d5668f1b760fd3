"""`dynamo_xla.bucketed`: padding inputs to a few sizes, so that few executables serve them all."""

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dynamo_xla.compat import capturing, pytree
from dynamo_xla.notices import warn_once
from dynamo_xla.training import compiled
from dynamo_xla.user_code import positional_names

#: For each tensor's name: which of its dimensions are padded, and what each is called.
Dims = Mapping[str, Mapping[int, str]]
#: For each dimension's name: its real and its padded size.
Padding = Mapping[str, tuple[int, int]]

_TEXT_INPUTS = ("input_ids", "attention_mask", "token_type_ids", "position_ids", "labels")
_DEFAULT_SIZES = (16, 32, 64, 128, 256, 512)


def bucketed(
    fn: Any,
    dims: Dims | None = None,
    *,
    sizes: Sequence[int] | Mapping[str, Sequence[int]] = _DEFAULT_SIZES,
    pad_values: Mapping[str, float] | None = None,
    output_dims: Dims | None = None,
    in_place: bool = False,
) -> Any:
    """Pad named dimensions up to the next of `sizes`, call `fn` compiled, and cut outputs back.

    Args:
        fn: a module or a function. It is compiled here unless it already is.
        dims: such as `{"x": {0: "batch"}}`, by argument name or dict key. By default, the
            length of Hugging Face text inputs.
        sizes: one list for all named dimensions, or a list per name.
        pad_values: by input name. The default is 0, and -100 for `labels`.
        output_dims: the same form as `dims`, by key or position. Without it, the first padded
            call also runs once in eager, unpadded, to learn which dimensions to cut.
        in_place: replace the module's `forward` and return the module itself.
    """
    plain = compiled.uncompiled(fn)
    module = plain if isinstance(plain, nn.Module) else None
    if in_place:
        if module is None:
            raise TypeError("in_place=True needs a module, whose forward it replaces.")
        settings = compiled.inside(fn)
        capturing.undo_module_compile(module)
        fn = module.forward
        plain = compiled.uncompiled(fn)
        if plain is fn:
            options = vars(settings.options) if settings else {}
            fn = compiled.expecting_many_shapes(compiled.compile(fn, **options))
    elif plain is fn:
        fn = compiled.expecting_many_shapes(compiled.compile(fn))
    buckets = _Buckets(fn, plain, module, dims, sizes, pad_values or {}, output_dims)

    @functools.wraps(getattr(plain, "forward", plain), updated=())
    @torch.compiler.disable(recursive=False)
    def padded(*args: Any, **kwargs: Any) -> Any:
        return buckets.call(args, kwargs)

    if module is not None and in_place:
        module.forward = _Forward(buckets, plain)
        return module
    return padded


class _Forward:
    """A module's `forward` that follows the module through `copy.deepcopy` and pickling."""

    def __init__(self, buckets: "_Buckets", plain: Any) -> None:
        self._buckets = buckets
        functools.update_wrapper(self, plain, updated=())

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._buckets.call(args, kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return _forward_of, (self._buckets.module, *self._buckets.settings)


def _forward_of(module: nn.Module, *settings: Any) -> _Forward:
    plain = type(module).forward.__get__(module)
    return _Forward(_Buckets(compiled.compile(plain), plain, module, *settings), plain)


class _Buckets:
    def __init__(self, fn: Any, plain: Any, module: nn.Module | None, *settings: Any) -> None:
        self.fn, self.plain, self.module, self.settings = fn, plain, module, settings
        dims, sizes, pad_values, self.output_dims = settings
        self.is_text = dims is None
        self.dims: Dims = {name: {1: "length"} for name in _TEXT_INPUTS} if dims is None else dims
        self.pad_values = {"labels": -100, **pad_values}
        names = {name for axes in self.dims.values() for name in axes.values()}
        self.sizes = {name: _checked_sizes(name, sizes) for name in names}
        self.positional = positional_names(plain)
        #: For each kind of result: the padded dimensions, and what was learned of them.
        self._learned: dict[Any, list[dict[int, str]]] = {}

    def call(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        padding: dict[str, tuple[int, int]] = {}
        names = [*self.positional, *[""] * len(args)]
        padded_args = [
            self._pad(name, value, padding) for name, value in zip(names, args, strict=False)
        ]
        padded_kwargs = {name: self._pad(name, value, padding) for name, value in kwargs.items()}
        if not padding:
            raise ValueError(f"None of {', '.join(self.dims)} is among the inputs. Check `dims`.")
        result = self.fn(*padded_args, **padded_kwargs)
        padding = {name: pair for name, pair in padding.items() if pair[0] != pair[1]}
        if not padding:
            return result
        found, structure = pytree.tree_flatten_with_path(result)
        leaves = [leaf for _, leaf in found]
        if self.output_dims is not None:
            cuts = [self.output_dims.get(_last_key(path), {}) for path, _ in found]
        else:
            kind = (
                structure,
                frozenset(padding),
                tuple(getattr(leaf, "ndim", None) for leaf in leaves),
            )
            cuts = self._learned.get(kind) or self._learn(kind, leaves, padding, args, kwargs)
        return pytree.tree_unflatten(
            [_cut(*each, padding) for each in zip(leaves, cuts, strict=True)], structure
        )

    def _pad(self, name: str, value: Any, padding: dict[str, tuple[int, int]]) -> Any:
        if isinstance(value, Mapping):
            items = {key: self._pad(key, item, padding) for key, item in value.items()}
            return items if any(items[key] is not value[key] for key in items) else value
        if not isinstance(value, Tensor) or name not in self.dims:
            return value
        axes = {
            dim: axis for dim, axis in self.dims[name].items() if -value.dim() <= dim < value.dim()
        }
        if len(axes) < len(self.dims[name]) and not self.is_text:
            raise ValueError(
                f"{name} has shape {list(value.shape)}, which lacks a dimension in `dims`."
            )
        widths = [0] * (2 * value.dim())
        for dim, axis in axes.items():
            size = value.shape[dim]
            real, padded = padding.setdefault(axis, (size, self._bucket(axis, size, name)))
            if real != size:
                raise ValueError(f"{axis!r} is {size} in {name}, but {real} in an earlier input.")
            widths[2 * (value.dim() - 1 - dim % value.dim()) + 1] = padded - size
        value = F.pad(value, widths, value=self.pad_values.get(name, 0))
        for dim in axes:  # one traced graph then serves every bucket
            capturing.prefer_dynamic(value, dim % value.dim())
        return value

    def _bucket(self, axis: str, size: int, name: str) -> int:
        for bucket in self.sizes[axis]:
            if bucket >= size:
                return bucket
        raise ValueError(
            f"{name} has {axis} {size}, but the largest bucket is {self.sizes[axis][-1]}. "
            "Shorten the input, or add a larger size to `sizes`."
        )

    def _learn(
        self, kind: Any, leaves: Sequence[Any], padding: Padding, args: Any, kwargs: Any
    ) -> list[dict[int, str]]:
        """Sizes alone cannot tell a padded dimension from a width that happens to be equal."""
        with self._leaving_no_trace():
            state = torch.get_rng_state()
            reference = pytree.tree_leaves(self.plain(*args, **kwargs))
            is_random = not torch.equal(state, torch.get_rng_state())
        axis_of = {pair: name for name, pair in padding.items()}
        cuts: list[dict[int, str]] = [{} for _ in leaves]
        for leaf, plain, cut in zip(leaves, reference, cuts, strict=True):
            pairs = zip(plain.shape, leaf.shape, strict=True) if isinstance(leaf, Tensor) else ()
            for dim, pair in enumerate(pairs):
                if pair[0] != pair[1] and pair not in axis_of:
                    raise ValueError(
                        f"Padding turned an output of shape {list(plain.shape)} into "
                        f"{list(leaf.shape)}. Say which dimensions to cut with `output_dims`."
                    )
                cut.update({dim: axis_of[pair]} if pair[0] != pair[1] else {})
            if not is_random and isinstance(leaf, Tensor):
                _warn_if_changed(_cut(leaf, cut, padding), plain)
        if len(axis_of) == len(padding):  # otherwise two names were indistinguishable this time
            self._learned[kind] = cuts
        return cuts

    @contextlib.contextmanager
    def _leaving_no_trace(self) -> Iterator[None]:
        training = self.module is not None and self.module.training
        buffers = [(b, b.clone()) for b in self.module.buffers()] if training else []  # type: ignore[union-attr]
        try:
            with torch.no_grad(), torch.random.fork_rng(devices=[]):
                yield
        finally:
            for buffer, before in buffers:
                buffer.data.copy_(before)


def _checked_sizes(axis: str, sizes: Any) -> list[int]:
    listed = sizes.get(axis) if isinstance(sizes, Mapping) else sizes
    if not listed or not all(isinstance(size, int) and size > 0 for size in listed):
        raise ValueError(f"`sizes` must give positive whole numbers for {axis!r}, not {listed!r}.")
    return sorted(listed)


def _last_key(path: Sequence[Any]) -> Any:
    entry = path[-1] if path else None
    return next(
        (getattr(entry, part) for part in ("key", "name", "idx") if hasattr(entry, part)), 0
    )


def _cut(leaf: Any, dims: Mapping[int, str], padding: Padding) -> Any:
    cuts = [(dim, padding[axis][0]) for dim, axis in dims.items() if axis in padding]
    for dim, size in cuts:
        leaf = leaf.narrow(dim, 0, size)
    return leaf.contiguous() if cuts else leaf


def _warn_if_changed(padded: Tensor, plain: Tensor) -> None:
    if not plain.numel() or padded.shape != plain.shape:
        return
    slack = 0.05 if plain.dtype.itemsize == 2 else 1e-3
    scale = float(plain.abs().double().nan_to_num(0, 0, 0).max())
    if not torch.allclose(padded.detach(), plain, slack, slack * scale, equal_nan=True):
        warn_once(
            "padding changes results",
            "padding changes this function's results. It is safe only where rows are independent "
            "or a mask hides the padding; pass the mask, or pad with a value that has no effect.",
        )
