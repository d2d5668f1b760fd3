"""What Dynamo traces in place of a `GradScaler`: an overflow chooses values, not a branch."""

import contextlib
import threading
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, optim
from torch.amp import GradScaler

from dynamo_xla.compat import modes, optimizers
from dynamo_xla.compat.optimizers import READY, STEPPED, UNSCALED
from dynamo_xla.training.optimizer_proxy import Pairs, StockOptimizerProxy, shadowing


class ScalerProxy:
    """A traceable `GradScaler`.

    It raises where the real one would, and the step then runs in pieces.
    """

    def __init__(self) -> None:
        self.lock = threading.RLock()

    def prepare(self, scaler: GradScaler, pairs: Pairs) -> None:
        with modes.plain_torch():
            self.factor, self.streak = optimizers.scale_and_streak(scaler)
        self.growth, self.backoff = scaler.get_growth_factor(), scaler.get_backoff_factor()
        self.interval = scaler.get_growth_interval()
        self.stand_ins = [proxy for _, proxy in pairs]
        self.is_fused = [optimizers.unscales_by_itself(optimizer) for optimizer, _ in pairs]
        reached = [id(optimizer) for optimizer, _ in pairs]
        self._ids = [*dict.fromkeys([*reached, *optimizers.optimizers_under_way(scaler)])]
        self.progress = tuple(optimizers.progress_of(scaler, self._ids))

    def finish(self, scaler: GradScaler) -> None:
        optimizers.set_progress(scaler, dict(zip(self._ids, self.progress, strict=True)))
        self.stand_ins = []

    def scale(self, outputs: Any) -> Any:
        if isinstance(outputs, Tensor):
            return outputs * self.factor.to(outputs.device)
        return type(outputs)([self.scale(each) for each in outputs])

    def unscale_(self, optimizer: optim.Optimizer) -> None:
        self._unscale(self._index_of(optimizer))

    def step(self, optimizer: optim.Optimizer) -> None:
        index = self._index_of(optimizer)
        proxy = self.stand_ins[index]
        if not isinstance(proxy, StockOptimizerProxy) or self.progress[index][0] == STEPPED:
            raise RuntimeError("GradScaler can skip only a stock optimizer's step, once per update")
        if self.progress[index][0] == READY:
            self._unscale(index, as_fused=self.is_fused[index])
        overflowed: Any = self.progress[index][1]
        proxy.step_unless(overflowed != 0)
        self._note(index, STEPPED, overflowed)

    def update(self, new_scale: float | Tensor | None = None) -> None:
        if isinstance(new_scale, float):
            self.factor.fill_(new_scale)
        elif new_scale is not None:
            self.factor.copy_(new_scale)
        else:
            overflowed = torch.stack([x for _, x in self.progress if x is not None]).any()
            shrunk, grown = (
                (self.factor.double() * x).float() for x in (self.backoff, self.growth)
            )
            is_due = self.streak + 1 == self.interval
            kept = torch.where(is_due & grown.isfinite(), grown, self.factor)
            self.factor.copy_(torch.where(overflowed, shrunk, kept))
            self.streak.copy_(torch.where(overflowed | is_due, 0, self.streak + 1))
        self.progress = ((READY, None),) * len(self.progress)

    def _index_of(self, optimizer: Any) -> int:
        return [each is optimizer.step.__self__ for each in self.stand_ins].index(True)

    def _note(self, index: int, stage: int, overflowed: Tensor) -> None:
        self.progress = (*self.progress[:index], (stage, overflowed), *self.progress[index + 1 :])

    def _unscale(self, index: int, as_fused: bool = False) -> None:
        groups = self.stand_ins[index].groups
        grads = [p.grad for group in groups for p in group["params"] if p.grad is not None]
        if self.progress[index][0] != READY:
            raise RuntimeError("GradScaler has already unscaled these gradients")
        if not as_fused and any(grad.dtype == torch.float16 for grad in grads):
            raise ValueError("GradScaler does not unscale float16 gradients")
        with torch.no_grad():
            overflowed = ~torch.stack([grad.isfinite().all() for grad in grads]).all()
            if as_fused:  # a fused kernel that skips its step leaves the gradients alone
                divisor = torch.where(overflowed, 1, self.factor)
                for grad in grads:
                    grad.div_(divisor)
            else:
                inverse = self.factor.double().reciprocal().float()
                for grad in grads:
                    grad.mul_(inverse)
        self._note(index, UNSCALED, overflowed.float())


_stand_ins: weakref.WeakKeyDictionary[GradScaler, ScalerProxy] = weakref.WeakKeyDictionary()


@contextlib.contextmanager
def proxied(scaler: GradScaler, pairs: Pairs) -> Iterator[None]:
    """Shadow a stock scaler's methods with its proxy's. Any other scaler is traced as it is."""
    proxy = _stand_ins.setdefault(scaler, ScalerProxy())
    with proxy.lock, contextlib.ExitStack() as stack:
        if scaler.is_enabled() and optimizers.is_stock(scaler):
            proxy.prepare(scaler, pairs)
            stack.callback(proxy.finish, scaler)
            methods = {name: getattr(proxy, name) for name in optimizers.METHODS}
            stack.enter_context(shadowing(scaler, **methods))
        yield
