import os
import zlib

import pytest
import torch

from dynamo_xla import errors, metrics
from tests import padding_helpers


def pytest_addoption(parser):
    parser.addoption("--part", metavar="K/N", help="only the Kth of N parts of the tests, from 0")


def pytest_collection_modifyitems(config, items):
    if config.option.part:
        part, count = map(int, config.option.part.split("/"))
        items[:] = [x for x in items if zlib.crc32(x.nodeid.encode()) % count == part]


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
    errors.forget_warnings()
    settings = torch._dynamo.config, torch.compiler.config
    before = [each.get_config_copy() for each in settings]
    with padding_helpers.padding_must_work():
        yield
    assert [each.get_config_copy() for each in settings] == before, "torch's settings have changed"


@pytest.fixture
def disk_cache(monkeypatch):
    monkeypatch.delenv("DYNAMO_XLA_CACHE_SIZE_MB")
    return os.environ["DYNAMO_XLA_CACHE_DIR"]
