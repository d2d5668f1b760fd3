import os

import pytest
import torch

from dynamo_xla import metrics, notices


@pytest.fixture(autouse=True)
def fresh_compiler(monkeypatch, tmp_path):
    """Every test starts with no graphs, no counts, no warnings given, and no disk cache."""
    monkeypatch.setenv("DYNAMO_XLA_CACHE_DIR", str(tmp_path / "xla-cache"))
    monkeypatch.setenv("DYNAMO_XLA_CACHE_SIZE_MB", "0")
    for name in ("DYNAMO_XLA_DEBUG_LEVEL", "PT_XLA_DEBUG_LEVEL"):
        monkeypatch.delenv(name, raising=False)
    torch._dynamo.reset()
    torch.manual_seed(0)
    metrics.reset()
    notices.forget()
    settings = torch._dynamo.config, torch.compiler.config
    before = [each.get_config_copy() for each in settings]
    yield
    assert [each.get_config_copy() for each in settings] == before, "torch's settings have changed"


@pytest.fixture
def disk_cache(monkeypatch):
    monkeypatch.delenv("DYNAMO_XLA_CACHE_SIZE_MB")
    return os.environ["DYNAMO_XLA_CACHE_DIR"]
