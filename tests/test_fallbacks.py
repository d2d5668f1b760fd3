"""What XLA does not run is counted and named; and users' own rules."""

import warnings

import jax.numpy as jnp
import pytest
import torch

import dynamo_xla
from dynamo_xla import metrics
from dynamo_xla.lowering import registry
from tests.helpers import assert_close, check, on_xla, run_python, xla


@torch.library.custom_op("tests::rank", mutates_args=())
def rank(x: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(x.numpy(force=True).argsort().argsort()).to(x.dtype)


@torch.library.custom_op("tests::bump", mutates_args=["x"])
def bump(x: torch.Tensor) -> None:
    x.add_(1)


rank.register_fake(lambda x: x.new_empty(x.shape))


@pytest.fixture(autouse=True)
def no_rules_of_other_tests(monkeypatch):
    monkeypatch.setattr(registry, "_external", {})


def test_a_custom_op_runs_in_eager_between_two_executions_and_warns_once():
    def function(x):
        return rank(x.sin()).T[1:].exp()

    compiled, x = xla(function), torch.randn(3, 4)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert_close([compiled(x), compiled(x)], [function(x)] * 2)
    (warning,) = [str(w.message) for w in caught if w.category is dynamo_xla.XlaWarning]
    assert "tests.rank.default" in warning and "rank(x.sin())" in warning
    assert (metrics.snapshot().executions, metrics.snapshot().fallbacks) == (
        4,
        {"tests.rank.default": 2},
    )


@pytest.mark.filterwarnings("ignore::dynamo_xla.XlaWarning")
class TestCounting:
    def test_a_custom_op_that_writes(self):
        def function(x):
            bump(x)
            return x * 2

        x = torch.zeros(3)
        assert xla(function)(x).tolist() == [2] * 3 and x.tolist() == [1] * 3
        assert metrics.snapshot().fallbacks == {"tests.bump.default": 1}

    @pytest.mark.parametrize(
        "function", [lambda x: (x > 0).nonzero() + 1, lambda x: x.nonzero() + 1]
    )
    def test_a_shape_that_depends_on_data_is_counted_on_every_call(self, function):
        compiled, x = xla(function), torch.randn(5)
        assert_close([compiled(x), compiled(x)], [function(x)] * 2)
        assert metrics.snapshot().fallbacks == {"aten.nonzero.default": 2}
        assert metrics.snapshot().executions >= 2

    def test_a_graph_that_aot_autograd_cannot_trace(self):
        x, value = torch.randn(4, requires_grad=True), torch.tensor(2)
        result = xla(lambda x, start: x.narrow(0, start, 2) * 2)(x, value)
        assert result[0] == 2 * x[2] and metrics.snapshot().fallbacks.total() == 1

    def test_a_skipped_frame(self):
        dynamo_xla.compile(lambda x: torch.compiler.disable(torch.sin)(x), name="lazy")(
            torch.ones(2)
        )
        assert metrics.snapshot().fallbacks == {"skipped frame: lazy": 1}

    @pytest.mark.parametrize(
        "make",
        [
            lambda: torch.eye(3).to_sparse(),
            lambda: torch.empty(3, device="meta"),
            lambda: torch.quantize_per_tensor(torch.ones(3), 0.5, 0, torch.qint8),
            lambda: torch.empty(3, dtype=torch.float4_e2m1fn_x2),
        ],
    )
    def test_tensors_that_xla_does_not_take_run_in_eager(self, make):
        x = make()
        result = dynamo_xla.compile(lambda x: x.clone())(x)
        assert (result.layout, result.device, result.dtype) == (x.layout, x.device, x.dtype)
        assert (metrics.snapshot().executions, metrics.snapshot().fallbacks.total()) == (0, 1)


@pytest.mark.parametrize("function", [lambda x: rank(x + 1), lambda x: (x + 1).nonzero()])
def test_option_full_graph_forbids_fallbacks_before_anything_runs(function):
    with pytest.raises(dynamo_xla.GraphBreakError, match=r"test_fallbacks\.py"):
        xla(function, full_graph=True)(torch.randn(3))
    assert metrics.snapshot().executions == 0


def test_a_users_rule_keeps_a_custom_op_in_xla():
    dynamo_xla.register_lowering(rank)(lambda x: jnp.argsort(jnp.argsort(x)).astype(x.dtype))
    check(lambda x: rank(x.sin()) + 1, torch.randn(3, 4))


def test_a_changed_rule_never_hits_the_old_executable(disk_cache):
    for constant in (1.0, 2.0):
        torch._dynamo.reset()
        dynamo_xla.register_lowering(torch.ops.aten.sin)(lambda x, c=constant: x * 0 + c)
        assert xla(lambda x: x.sin())(torch.zeros(1)) == constant


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (lambda x: x[:1], r"returned shape \(1,\), but the op gives \(3,\)"),
        (jnp.argsort, "returned dtype int64, but the op gives float32"),
        (lambda x: None, "returned NoneType"),
        (lambda x: 1 / 0, "division by zero"),
    ],
)
def test_a_faulty_rule_is_an_error_and_not_a_fallback(rule, message):
    dynamo_xla.register_lowering(rank)(rule)
    with pytest.raises(dynamo_xla.LoweringError, match=f"tests.rank.default.*{message}"):
        xla(lambda x: rank(x))(torch.randn(3))
    assert not metrics.snapshot().fallbacks


def test_only_functional_operators_can_get_a_rule():
    with pytest.raises(TypeError, match="takes an operator"):
        dynamo_xla.register_lowering(torch.sin)
    with pytest.raises(ValueError, match="writes to its inputs"):
        dynamo_xla.register_lowering(bump)


def test_every_core_op_with_a_static_shape_has_a_rule_or_a_decomposition():
    from dynamo_xla.lowering import support

    names = [
        name[6:].partition(".")
        for name in torch._C._dispatch_get_all_op_names()
        if name.startswith("aten::")
    ]
    ops = [
        getattr(getattr(torch.ops.aten, packet), overload or "default")
        for packet, _, overload in names
    ]
    core = [op for op in ops if torch.Tag.core in op.tags]
    missing = {
        str(op) for op in core if not (registry.rule_for(op) or registry.decomposition_for(op))
    }
    assert len(core) > 180
    on_host = {str(op) for op in support._SIZE_QUERIES}
    never_in_a_functional_graph = {"aten.resize_.default"}
    not_static = {"aten.nonzero.default", "aten._local_scalar_dense.default"}
    assert missing - on_host == never_in_a_functional_graph | not_static


@pytest.mark.slow
def test_torch_xla2_serves_an_op_that_has_no_rule_here():
    run_python("""
        import torch, dynamo_xla
        assert dynamo_xla.use_torch_xla2() > 0
        x = torch.rand(5) + 1
        y = torch.compile(lambda x: torch.special.bessel_y0(x) * 2, backend="xla")(x)
        torch.testing.assert_close(y, torch.special.bessel_y0(x) * 2, rtol=1e-4, atol=1e-4)
        counts = dynamo_xla.metrics.snapshot()
        assert counts.executions == 1 and not counts.fallbacks
    """)


@pytest.mark.parametrize("compile", [xla, dynamo_xla.compile])
def test_calls_past_the_recompile_limit_are_counted_and_earlier_graphs_still_run(compile):
    def function(x, word):
        return x + len(word)

    compiled, x = compile(function), torch.ones(2)
    with torch._dynamo.config.patch(recompile_limit=2):
        with pytest.warns(dynamo_xla.XlaWarning, match="function runs in eager.*recompiled"):
            results = [compiled(x, word)[0].item() for word in ("a", "bb", "ccc", "ccc", "dddd")]
        assert results == [2, 3, 4, 4, 5]
        assert metrics.snapshot().fallbacks == {"past the recompile limit: function": 3}
        with on_xla(executions=1):
            compiled(x, "a")


@pytest.mark.parametrize("compile", [xla, dynamo_xla.compile])
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_quantised_layer_is_counted_and_named(compile):
    model = torch.ao.quantization.quantize_dynamic(torch.nn.Sequential(torch.nn.Linear(4, 4)))
    compiled, x = compile(lambda x: model(x + 1) * 2), torch.randn(2, 4)
    with pytest.warns(dynamo_xla.XlaWarning, match="quantized.*linear runs in eager"):
        assert_close([compiled(x), compiled(x)], [model(x + 1) * 2] * 2)
    assert metrics.snapshot().fallbacks.total() == 2
