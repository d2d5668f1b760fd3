"""torch modules in JAX, against eager and its autograd."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from dynamo_xla import GraphBreakError, extract_jax
from dynamo_xla.models.builtin import SmallGpt
from tests.helpers import assert_close, run_python

pytestmark = pytest.mark.filterwarnings("error:Explicitly requested dtype")


def in_torch(tree):
    return jax.tree.map(lambda x: torch.tensor(np.array(x)), tree)


class Reversed(torch.autograd.Function):
    forward, backward = staticmethod(lambda ctx, x: x * 1), staticmethod(lambda ctx, grad: -grad)


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.gpt = SmallGpt(layers=1, width=16, vocabulary=11, length=8)
        self.gpt.head.weight = self.gpt.tokens.weight

    def forward(self, ids, *, scale=1):
        logits = Reversed.apply(self.gpt(ids)) * scale
        logits = logits + logits.detach().square() / 9
        return {"loss": F.cross_entropy(logits.flatten(0, 1), ids.flatten()), "logits": logits}


@pytest.mark.parametrize("x64", [False, True])
def test_jit_grad_and_vmap(x64):
    model, ids = Classifier(), torch.randint(11, (3, 2, 5))
    with jax.enable_x64(x64):
        states, fn = extract_jax(model)
        assert {*model.state_dict()} - {*states} == {"gpt.head.weight"}

        def loss(states, ids):
            return fn(states, (ids,), {"scale": 2})["loss"]

        logits = fn(states, (ids[0].numpy(),))["logits"]
        per_batch = jax.jit(jax.vmap(jax.value_and_grad(loss), (None, 0)))(states, ids.numpy())
    assert_close(in_torch(logits), model(ids[0])["logits"])
    losses, grads = in_torch(per_batch)
    for at, own in enumerate(ids):
        expected = model(own, scale=2)["loss"]
        wanted = torch.autograd.grad(expected, [*map(model.get_parameter, grads)])
        assert_close([losses[at], *(grad[at] for grad in grads.values())], [expected, *wanted])


def test_buffers_come_back_and_random_numbers_follow_the_key():
    model, x = nn.Sequential(nn.BatchNorm1d(40), nn.Dropout(0.5)), torch.randn(50, 40)
    states, fn = extract_jax(model)

    @jax.jit
    def run(bias, key):
        y, new = fn(states | {"0.bias": bias}, (x.numpy(),), key=key, return_states=True)
        return y.sum(), (y, new)

    grad, (y, new) = in_torch(jax.grad(run, has_aux=True)(states["0.bias"], jax.random.key(0)))
    assert model[0].num_batches_tracked == 0 and 0.4 < (y == 0).float().mean() < 0.6
    assert_close((y, grad), (model[0](x) * (y != 0) * 2, (y != 0).sum(0) * 2.0))
    assert_close(
        [new[name].float() for name in states], [v.float() for v in model.state_dict().values()]
    )
    same, other = (in_torch(run(states["0.bias"], jax.random.key(n))[1][0]) for n in (0, 1))
    assert torch.equal(same == 0, y == 0) and not torch.equal(other == 0, y == 0)
    with pytest.raises(ValueError, match="Pass key="):
        fn(states, (x.numpy(),))
    model.eval()
    assert_close(in_torch(fn(jax.tree.map(np.array, new), (x.numpy(),))), model(x))


def test_what_cannot_be_done_is_clear():
    states, fn = extract_jax(nn.Embedding(4, 2))
    assert jnp.isnan(fn(states, (jnp.array([1, 4]),))).all()
    with pytest.raises(ValueError, match="differ from the module's in weight"):
        fn({}, (jnp.array([1]),))
    with pytest.raises(TypeError, match="Convert the tensor"):
        fn(states, (torch.tensor([1]),))

    class Unique(nn.Module):
        def forward(self, x):
            return x.nonzero()

    with pytest.raises(GraphBreakError, match="nonzero"):
        extract_jax(Unique())[1]({}, (jnp.ones(2),))


@pytest.mark.slow
def test_sharded_arrays():
    run_python(
        """
        import jax, torch
        from jax.sharding import AxisType, NamedSharding, PartitionSpec as P
        from tests.test_extract_jax import *

        model, ids = Classifier(), torch.randint(11, (4, 5))
        states, fn = extract_jax(model)
        weights = [*map(model.get_parameter, sorted(states))]
        expected = torch.autograd.grad(model(ids)["loss"], weights)
        for kind in (AxisType.Auto, AxisType.Explicit):
            mesh = jax.make_mesh((2, 2), ("data", "model"), (kind, kind))
            specs = {x: NamedSharding(mesh, P("model") if ".up." in x else P()) for x in states}
            given = jax.device_put((states, ids.numpy()), (specs, NamedSharding(mesh, P("data"))))
            step = jax.jit(jax.grad(lambda states, ids: fn(states, (ids,))["loss"]))
            assert "all-reduce" in step.lower(*given).compile().as_text()
            assert_close([*in_torch(step(*given)).values()], expected)
        """,
        XLA_FLAGS="--xla_force_host_platform_device_count=4",
    )
