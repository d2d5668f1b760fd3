"""A hook on every module's forward that comes and goes without making Dynamo trace again."""

from collections.abc import Callable

from torch.nn.modules import module as _module

#: The public function would give it a new key each time, and Dynamo guards on keys.
_KEY = -1


def before_any_forward(hook: Callable[..., None] | None) -> None:
    if hook is None:
        _module._global_forward_pre_hooks.pop(_KEY, None)
    else:
        _module._global_forward_pre_hooks[_KEY] = hook
