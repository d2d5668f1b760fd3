"""The server's plans on disk. Whatever could change a trace makes a miss."""

import importlib
import json
import os
import sys
from pathlib import Path

import pytest
import torch
import transformers as hf

from dynamo_xla import devices, metrics
from dynamo_xla.cli.arguments import parser
from dynamo_xla.cli.serve import load_model, settings_of
from dynamo_xla.compiling import disk_cache as cache
from dynamo_xla.kernels import isa
from dynamo_xla.serving.generate import plan_cache
from dynamo_xla.serving.generate.model_runner import TokenChunk
from dynamo_xla.serving.generate.starting import start_runner
from tests import tiny_models
from tests.helpers import assert_close, run_python


def loaded(folder, *flags):
    arguments = parser().parse_args(["serve", str(folder), "--slots=1", "--context=16", *flags])
    model = load_model(arguments)
    return model.function, model.files, settings_of(arguments)


def key_of(folder, *flags):
    return plan_cache.key_for(*loaded(folder, *flags), devices.own_cpu())


def traces(folder):
    """Whether a start traces. Its logits must be eager's either way."""
    metrics.reset()
    runner = start_runner(*loaded(folder))
    runner.reset_slot(0, 0, 0)
    expected = hf.AutoModelForCausalLM.from_pretrained(folder)(torch.tensor([[4, 9, 7]])).logits[
        :, -1
    ]
    assert_close(runner.run([TokenChunk(0, 0, [4, 9, 7])], runner.shape_for(tokens=3)), expected)
    return metrics.snapshot().tracing_seconds > 0


def edit_config(folder):
    config = json.loads((path := folder / "config.json").read_text())
    path.write_text(json.dumps(config | {"hidden_act": "gelu"}))


def test_each_part_of_the_key_counts(tmp_path, monkeypatch):
    folder = tiny_models.chat(tmp_path)
    keys = [key_of(folder)]
    assert key_of(folder, "--port=1") == keys[0] and key_of(folder, "--trust-remote-code") is None
    flags = (
        "--slots=2",
        "--context=32",
        "--cache-mb=9",
        "--dtype=bfloat16",
        "--quantize=int8",
        "--quantize=int4",
    )
    keys += [key_of(folder, flag) for flag in flags]
    weights = folder / "model.safetensors"

    def rewrite_weights():
        before = weights.stat()
        weights.write_bytes(weights.read_bytes()[:-4] + bytes(4))
        os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))

    for change in (
        rewrite_weights,
        lambda: edit_config(folder),
        lambda: monkeypatch.setenv("TRANSFORMERS_ANYTHING", "1"),
        lambda: monkeypatch.setenv("XLA_FLAGS", "--xla_cpu_enable_fast_math=false"),
        lambda: monkeypatch.setattr(sys.modules["transformers"], "__version__", "5.99.0"),
        lambda: monkeypatch.setattr(cache, "_installation", lambda: ("another torch or jax",)),
        lambda: monkeypatch.setattr(devices, "cpu_threads", 99),
        lambda: monkeypatch.setattr(isa, "available", lambda: [isa.NEON, isa.AVX2]),
    ):
        change()
        keys.append(key_of(folder))
    assert None not in keys and len(set(keys)) == len(keys)
    model, *rest = loaded(folder)
    model.model.norm.__class__ = type("Own", (type(model.model.norm),), {})
    assert plan_cache.key_for(model, *rest, devices.own_cpu()) is None


@pytest.mark.slow
def test_a_stale_or_damaged_entry_is_a_miss(tmp_path, disk_cache, monkeypatch):
    folder, library = tiny_models.chat(tmp_path / "model"), tmp_path / "some_library.py"
    library.write_text("FACTOR = 1")
    monkeypatch.syspath_prepend(tmp_path)
    importlib.import_module("some_library")
    assert traces(folder) and not traces(folder)
    assert metrics.snapshot().compiles == 0 < metrics.snapshot().loading_seconds
    for change in (
        lambda: library.write_text("FACTOR = 2"),
        lambda: [x.write_bytes(x.read_bytes()[:-9]) for x in Path(disk_cache).glob("*.steps")],
        lambda: min(Path(disk_cache).glob("*.xla")).unlink(),
        lambda: edit_config(folder),
    ):
        change()
        assert traces(folder) and not traces(folder)


@pytest.mark.slow
def test_a_warm_start_imports_no_op_table(tmp_path, disk_cache):
    code = f"""
        import sys
        from tests.serving_helpers import in_process
        with in_process({str(tiny_models.chat(tmp_path / "model"))!r}, "--slots=1") as client:
            answer = client.post("/v1/completions", json={{"prompt": "a", "seed": 1}}).json()
        print(ascii(answer["choices"]))
        print("dynamo_xla.lowering" in sys.modules)
    """
    cold, warm = (run_python(code).splitlines() for _ in range(2))
    assert cold[0] == warm[0] and (cold[1], warm[1]) == ("True", "False")
