"""The contract with torch and JAX: each test fails when a private name changes its meaning."""

import traceback

import jax
import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import CheckpointPolicy, checkpoint

import dynamo_xla
from dynamo_xla.compat import (
    capturing,
    dynamo,
    dynamo_messages,
    frames,
    jaxprs,
    node_meta,
    optimizers,
    patching,
    pjrt,
    probes,
    storages,
    symints,
    versions,
)
from dynamo_xla.compat.dynamo_messages import BreakKind
from dynamo_xla.frontend import aot
from dynamo_xla.lowering import registry
from tests.helpers import on_xla, run_python


def test_every_name_that_compat_spells_out_exists():
    names = probes.names_used()
    assert {"torch._C._storage_Use_Count", "jaxlib._jax.batched_device_put"} <= names
    assert [name for name in names if not probes.exists(name)] == []


@pytest.mark.parametrize("behaviour", probes.BEHAVIOURS)
def test_every_probe_holds(behaviour):
    assert probes.holds(behaviour)


def test_a_newer_version_is_told_what_it_lacks_and_is_otherwise_left_in_peace(monkeypatch, recwarn):
    monkeypatch.setattr(versions, "TORCH", (99, 0, 1))
    probes.report_on_untested_versions()
    assert not [each for each in recwarn if each.category is dynamo_xla.XlaWarning]
    monkeypatch.delattr(torch._C, "_storage_Use_Count")
    monkeypatch.setattr(storages, "_fields", lambda: None)
    expected = r"(?s)torch 99.0.1.*_storage_Use_Count is gone.*are all copied.*pip install .torch<"
    with pytest.warns(dynamo_xla.XlaWarning, match=expected):
        probes.report_on_untested_versions()


def test_only_ops_that_some_supported_torch_lacks_are_skipped():
    assert registry.skipped <= {"aten.cholesky"}
    assert ("aten.cholesky" in registry.skipped) != hasattr(torch.ops.aten, "cholesky")


def test_a_patch_that_finds_nothing_is_an_error():
    with pytest.raises(AttributeError), patching.replaced(torch, "no_such_name", None):
        pass


def test_the_counts_of_a_storages_holders():
    tensor = torch.ones(64)
    storage = tensor.untyped_storage()
    assert (storages.tensors_on(storage), storages.cpp_holders(tensor)) == (1, 0)
    view = tensor[1:]
    assert (storages.tensors_on(storage), storages.cpp_holders(tensor)) == (2, 1)
    assert storages.view_base(view) is tensor
    del view
    exported = np.from_dlpack(tensor)
    assert storages.tensors_on(storage) + storages.cpp_holders(tensor) > 1 and exported[0] == 1


@pytest.mark.parametrize("by_hand", [False, True])
def test_views_follow_a_swap_of_memory(by_hand):
    ones, twos = torch.ones(64), torch.full((64,), 2.0)
    view, swap = ones[3:], storages._fields().swap if by_hand else storages.swap_memory
    swap(ones.untyped_storage(), twos.untyped_storage())
    assert (view[0], twos[0], ones.resize_(4096)[0]) == (2, 1, 2)


def test_an_executable_runs_raw_and_survives_serialising():
    device = pjrt.make_cpu_device()
    kind = jax.ShapeDtypeStruct(
        (2,), np.float32, sharding=jax.sharding.SingleDeviceSharding(device)
    )
    lowered = jax.jit(lambda x: x + 1).lower(kind)
    loaded = pjrt.deserialize(pjrt.serialize(lowered.compile().runtime_executable()), device)
    x = pjrt.array_maker((2,), np.dtype("f"), device, copy=True)(np.ones(2, "f"))
    (result,) = pjrt.Runner(loaded, [kind]).run([x])
    assert storages.from_dlpack_capsule(pjrt.to_dlpack_capsule(result)).tolist() == [2, 2]
    with_callback = jax.jit(lambda x: jax.pure_callback(np.sin, x, x)).lower(np.ones(2, "f"))
    assert pjrt.calls_python(with_callback) and not pjrt.calls_python(lowered)


def test_part_of_a_jaxpr():
    traced = jax.make_jaxpr(lambda a, b: (a + b, b * 2))(1.0, 1.0)
    last, reads = jaxprs.only_last_result(traced)
    assert (last(5.0, 4.0), reads) == (8, [False, True])


@pytest.mark.parametrize(
    "switch, in_tf32",
    [
        ("pass", "convolutions recurrences"),
        ("torch.set_float32_matmul_precision('medium')", "matmuls convolutions recurrences"),
        ("cuda.matmul.allow_tf32, cudnn.allow_tf32 = True, False", "matmuls"),
        (
            "cuda.matmul.fp32_precision, cudnn.conv.fp32_precision = 'tf32', 'ieee'",
            "matmuls recurrences",
        ),
        (
            "torch.backends.fp32_precision, cudnn.rnn.fp32_precision = 'tf32', 'ieee'",
            "matmuls convolutions",
        ),
    ],
)
@pytest.mark.slow
def test_the_precision_on_a_gpu_under_old_and_new_switches(switch, in_tf32):
    code = f"""
        import torch
        from torch.backends import cuda, cudnn
        from dynamo_xla.compat import precision
        {switch}
        precision.elsewhere()
        kinds = "matmuls", "convolutions", "recurrences"
        print(*(kind for kind in kinds if getattr(precision.on_cuda(), kind) != "highest"))
    """
    assert run_python(code).strip() == in_tf32


def test_the_facts_that_tracing_leaves_on_nodes(monkeypatch):
    seen, phases, duplicate = [], set(), aot.recompute.duplicate_checkpointed

    def look(graph):
        seen.extend(dict(node.meta) for node in graph.nodes if node.op == "call_function")
        phases.update(map(node_meta.in_backward, graph.nodes))
        duplicate(graph)

    def step(weight):
        checkpoint(lambda w: w.sin().cos(), weight, use_reentrant=False).sum().backward()

    monkeypatch.setattr(aot.recompute, "duplicate_checkpointed", look)
    with on_xla(executions=1):
        dynamo_xla.compile(step, full_graph=True)(torch.ones(3, requires_grad=True))
    assert all(node_meta.EXAMPLE in facts for facts in seen)
    assert any("test_compat.py" in facts.get(node_meta.STACK_TRACE, "") for facts in seen)
    assert phases == {False, True}
    checkpointed = [facts for facts in seen if node_meta.CHECKPOINT_BLOCK in facts]
    assert CheckpointPolicy.PREFER_RECOMPUTE in {
        f.get(node_meta.CHECKPOINT_POLICY) for f in checkpointed
    }


def test_what_a_backend_can_learn_from_dynamo():
    learned = {}

    def backend(module, inputs):
        names = map(dynamo.input_source, module.graph.find_nodes(op="placeholder"))
        learned.update(names=[*names], code=dynamo.traced_code(), tracing=frames.is_tracing())
        return dynamo.aot_compile(module, inputs, None, None, look, None)

    def look(module, inputs):
        nodes = list(module.graph.nodes)
        learned["data_dependent"] = any(
            node_meta.DATA_DEPENDENT_SIZES in node.meta for node in nodes
        )
        sizes = [
            x for x in (n.meta.get(node_meta.EXAMPLE) for n in nodes) if isinstance(x, torch.SymInt)
        ]
        learned["hint"] = symints.size_hint(sizes[0])
        return dynamo.boxed_function(lambda args: module(*args))

    def function(model, x):
        return model(x).nonzero()

    model = nn.Sequential(nn.Linear(2, 2)).requires_grad_(False)
    torch.compile(function, backend=backend, fullgraph=True, dynamic=True)(model, torch.ones(5, 2))
    assert {"0.weight", "0.bias", None} == set(map(dynamo_messages.weight_name, learned["names"]))
    assert "x" in map(dynamo_messages.readable, learned["names"]) and any(
        map(dynamo_messages.is_size, learned["names"])
    )
    assert learned["code"] is function.__code__ and learned["tracing"] and not frames.is_tracing()
    assert learned["data_dependent"] and learned["hint"] == 5


@torch.compiler.disable
def disabled(x):
    return x


RECURRENT = nn.GRU(2, 2)
BREAKS = {
    BreakKind.BRANCH: lambda x: x if x.sum() > 0 else -x,
    BreakKind.SHAPE: lambda x: x.nonzero(),
    BreakKind.READ: lambda x: x.sum().item(),
    BreakKind.PRINT: lambda x: print(x),
    BreakKind.BACKWARD: lambda x: x.sum().backward(),
    BreakKind.REQUESTED: lambda x: torch._dynamo.graph_break(),
    BreakKind.DISABLED: lambda x: disabled(x),
    BreakKind.OP: lambda x: RECURRENT(x),
}


@pytest.mark.parametrize("kind", BreakKind)
def test_dynamos_wording_of_each_kind_of_break(kind):
    endings, codes, breaking = [], [], BREAKS[kind]

    def backend(module, inputs):
        endings.append(dynamo.break_ending(module))
        codes.append(dynamo.traced_code())
        return module.forward

    def function(x):
        breaking(x * 2)
        return x + 1

    torch.compile(function, backend=backend)(torch.ones(3, 2, requires_grad=True))
    assert dynamo_messages.break_kind(endings[0].reason, "") is kind
    assert isinstance(endings[0].user_stack[0], traceback.FrameSummary)
    assert dynamo_messages.original_name(codes[-1].co_name) == "function"
    assert dynamo_messages.resumed_line(codes[-1].co_name) == function.__code__.co_firstlineno + 1


def test_the_guard_that_failed():
    def function(x, word):
        return x + len(word)

    compiled = torch.compile(function, backend="eager")
    compiled(torch.ones(1), "a"), compiled(torch.ones(1), "bb")
    said, _ = dynamo_messages.guard_in_words(dynamo.failed_guard(function.__code__))
    assert said == "`word == 'a'` no longer holds"


def test_hooks_and_marks_on_optimizers_and_tensors():
    weight = nn.Parameter(torch.ones(1))
    optimizer = torch.optim.SGD([weight], 0.1)
    assert not optimizers.has_step_hooks(optimizer) and not capturing.has_gradient_hooks(weight)
    optimizer.register_step_pre_hook(print), weight.register_hook(print)
    assert optimizers.has_step_hooks(optimizer) and capturing.has_gradient_hooks(weight)
    torch.optim.lr_scheduler.StepLR(optimizer, 1)
    assert optimizers.is_schedulers(optimizer.step)
    assert optimizers.without_step_hooks(torch.optim.SGD.step) is not torch.optim.SGD.step


def test_a_trace_without_dynamo_can_say_that_it_is_compiling():
    with dynamo.marked_as_compiling():
        assert torch.compiler.is_compiling()
    assert not torch.compiler.is_compiling()
