"""Padding the inputs that a user has named to `bucketed`, and cutting the outputs back."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dynamo_xla.compat import capturing, pytree
from dynamo_xla.notices import warn_once
from dynamo_xla.user_code import positional_names

#: For each tensor's name: which of its dimensions are padded, and what each is called.
Dims = Mapping[str, Mapping[int, str]]
#: For each dimension's name: its real and its padded size.
Padding = Mapping[str, tuple[int, int]]

_TEXT_INPUTS = ("input_ids", "attention_mask", "token_type_ids", "position_ids", "labels")


class InputPadding:
    def __init__(
        self,
        dims: Dims | None,
        sizes: Any,
        pad_values: Mapping[str, float],
        output_dims: Dims | None,
        run: Callable[[Any, Any], Any],
        plain: Any,
        module: nn.Module | None,
    ) -> None:
        """`run` is the compiled form of `plain`."""
        self.run, self.plain, self.module, self.output_dims = run, plain, module, output_dims
        self.is_text = dims is None
        self.dims: Dims = {name: {1: "length"} for name in _TEXT_INPUTS} if dims is None else dims
        self.pad_values = {"labels": -100, **pad_values}
        names = {name for axes in self.dims.values() for name in axes.values()}
        self.sizes = {name: checked_sizes(name, sizes) for name in names}
        self.positional = positional_names(plain)
        #: For each kind of result: the padded dimensions, and what was learned of them.
        self._learned: dict[Any, list[dict[int, str]]] = {}

    def __call__(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        padding: dict[str, tuple[int, int]] = {}
        names = [*self.positional, *[""] * len(args)]
        padded_args = [
            self._pad(name, value, padding) for name, value in zip(names, args, strict=False)
        ]
        padded_kwargs = {name: self._pad(name, value, padding) for name, value in kwargs.items()}
        if not padding:
            raise ValueError(f"None of {', '.join(self.dims)} is among the inputs. Check `dims`.")
        result = self.run(padded_args, padded_kwargs)
        padding = {name: pair for name, pair in padding.items() if pair[0] != pair[1]}
        if not padding:
            return result
        found, structure = pytree.tree_flatten_with_path(result)
        leaves = [leaf for _, leaf in found]
        cuts: Sequence[Mapping[int, str]]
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


def checked_sizes(axis: str, sizes: Any) -> list[int]:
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
