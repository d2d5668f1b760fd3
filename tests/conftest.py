import os
import random
from collections import defaultdict

import pytest
import torch

from dynamo_xla import errors, metrics
from dynamo_xla.kernels import isa
from tests import padding_helpers

#: The quick tier runs this many cases of a parametrised test. The others are in the slow tier.
_QUICK_CASES = 1


def pytest_addoption(parser):
    parser.addoption("--sample", metavar="SEED", help="run a quarter of a `sampled` test's cases")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    _mark_slow_cases(items)
    if seed := config.getoption("--sample"):
        _sample(config, items, random.Random(seed))


def _cases_by_test(items):
    cases = defaultdict(list)
    for item in items:
        cases[item.path, item.originalname].append(item)
    return cases.values()


def _sample(config, items, choose):
    tests = _cases_by_test(item for item in items if item.get_closest_marker("sampled"))
    left_out = {item for own in tests for item in choose.sample(own, len(own) * 3 // 4)}
    config.hook.pytest_deselected(items=[*left_out])
    items[:] = [item for item in items if item not in left_out]


def _mark_slow_cases(items):
    for own in _cases_by_test(item for item in items if not item.get_closest_marker("slow")):
        quick = own[:: -(-len(own) // _QUICK_CASES)]
        for item in own:
            if item not in quick:
                item.add_marker("slow")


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


@pytest.fixture
def no_kernels(monkeypatch):
    """As on a processor that no kernel is written for."""
    monkeypatch.setattr(isa, "available", list)
