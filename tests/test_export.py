import json
import re
import shutil

import jax
import pytest
import torch
from torch import nn
from torch.export import Dim

import dynamo_xla
from dynamo_xla.bundle import manifest, writing
from dynamo_xla.models.builtin import SmallGpt
from tests.helpers import ROOT, assert_close, on_xla, run_python

VERSION_1 = ROOT / "tests" / "data" / "bundle-v1"
#: Of `Branching`. Like the others in that folder, it must never be exported again.
VERSION_2 = VERSION_1.with_name("bundle-v2")


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    model, path = SmallGpt(1, 16, 2, 20, 12).eval(), tmp_path_factory.mktemp("export") / "gpt"
    model.head.weight = model.tokens.weight
    shapes = {"tokens": {0: Dim("batch"), 1: Dim("length", max=12)}}
    dynamo_xla.export(model, (torch.zeros(2, 5, dtype=torch.int64),), path, shapes)
    return model, path


@pytest.fixture
def bundle(exported, tmp_path):
    return shutil.copytree(exported[1], tmp_path / "copy")


def test_symbolic_sizes_and_index_checks(exported):
    model, path = exported
    loaded = dynamo_xla.load(path)
    with on_xla(executions=3), torch.no_grad():
        for shape in (1, 1), (3, 12), (7, 4):
            tokens = torch.randint(20, shape)
            assert_close(loaded(tokens=tokens), model(tokens))
    with pytest.raises(IndexError, match="index 20 is out of bounds"):
        loaded(torch.tensor([[1, 20]]))
    with pytest.raises(ValueError, match=r"shape \[1, 13\]"):
        loaded(torch.zeros(1, 13, dtype=torch.int64))
    with pytest.raises(TypeError, match="int64"):
        loaded(torch.zeros(1, 3))
    assert sum(name in loaded.manifest["weights"] for name in ("head.weight", "tokens.weight")) == 1


def test_the_documented_lines_run_it_without_torch(exported):
    model, path = exported
    (snippet,) = re.findall(
        r"## With JAX alone.*?```python\n(.*?)```", (ROOT / "docs/export.md").read_text(), re.S
    )
    code = snippet.replace('"bundle"', repr(str(path)))
    code += "import sys; assert 'torch' not in sys.modules; print(outputs[0].tolist())"
    assert_close(
        torch.tensor(json.loads(run_python(code))), model(torch.tensor([[1, 2, 3]])).detach()
    )


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(2, dtype=torch.bfloat16))

    def forward(self, pair, scale, out):
        self.total += 1
        out.copy_(pair["a"] * scale + pair["b"][0])
        return {
            "total": self.total * 1,
            "more": [torch.rand(8), None, torch.linalg.inv(torch.diag(out))],
        }


def test_nested_arguments_state_writes_and_random_numbers(tmp_path):
    pair, out = {"a": torch.ones(2), "b": [torch.ones(2)]}, torch.zeros(4)[::2]
    dynamo_xla.export(Stateful(), (pair, 3, torch.zeros(2)), tmp_path / "bundle")
    loaded = dynamo_xla.load(tmp_path / "bundle")
    with on_xla(executions=2):
        first, second = loaded(pair, 3, out), loaded(pair, out=out)
    assert (
        out.tolist() == [4, 4] and second["total"].tolist() == [2, 2] and second["more"][1] is None
    )
    assert not torch.equal(first["more"][0], second["more"][0])
    assert_close(second["more"][2], torch.eye(2) / 4)
    with pytest.raises(ValueError, match="scale was fixed at 3"):
        loaded(pair, 4, out)


class Branching(nn.Module):
    def forward(self, x):
        return x.flip(0) if x.shape[0] % 3 else x * x.shape[0] ** -0.5


def test_a_size_that_takes_another_branch_is_refused(tmp_path):
    dynamo_xla.export(Branching(), torch.ones(6), tmp_path / "bundle", ({0: Dim.AUTO},))
    for loaded in map(dynamo_xla.load, [tmp_path / "bundle", VERSION_2]):
        with on_xla(executions=1):
            assert_close(loaded(torch.arange(9.0)), torch.arange(9.0) / 3)
        with pytest.raises(ValueError, match="% 3"):
            loaded(torch.ones(7))


def test_every_op_without_a_rule_is_listed(tmp_path):
    class Unsupported(nn.Module):
        def forward(self, x):
            return torch.special.airy_ai(x), x.nonzero()

    with pytest.raises(dynamo_xla.GraphBreakError, match=r"(?s)airy_ai.*test_export\.py.*nonzero"):
        dynamo_xla.export(Unsupported(), (torch.ones(2),), tmp_path / "bundle")
    assert not list(tmp_path.iterdir())


def test_a_failed_write_keeps_the_old_bundle_and_a_good_one_replaces_it(bundle, monkeypatch):
    before, model = sorted(path.name for path in bundle.iterdir()), nn.Linear(2, 2)
    with monkeypatch.context() as patch, pytest.raises(OSError, match="full"):
        patch.setattr(
            writing, "save_file", lambda *args: (_ for _ in ()).throw(OSError("disk full"))
        )
        dynamo_xla.export(model, torch.ones(2), bundle)
    assert sorted(path.name for path in bundle.iterdir()) == before
    dynamo_xla.load(bundle)
    dynamo_xla.export(model, torch.ones(2), bundle)
    assert_close(dynamo_xla.load(bundle)(torch.ones(2)), model(torch.ones(2)).detach())
    assert len(list(bundle.glob("*.safetensors"))) == 1


def test_a_folder_with_other_files_is_never_overwritten(tmp_path):
    (tmp_path / "manifest.json").write_text('{"name": "a web app"}')
    with pytest.raises(FileExistsError):
        dynamo_xla.export(nn.Linear(2, 2), torch.ones(2), tmp_path)


@pytest.mark.parametrize(
    ("pattern", "damage", "message"),
    [
        ("weights-*", lambda data: data[:-1] + b"\x7f", "does not match its checksum"),
        ("program-*", lambda data: data[:100], "does not match its checksum"),
        ("manifest.json", lambda data: data[:100], "not valid JSON"),
        ("manifest.json", lambda data: data.replace(b"int64", b"int32"), "has been changed"),
        (
            "manifest.json",
            lambda data: data.replace(b'version": 2', b'version": 3'),
            "Upgrade dynamo-xla",
        ),
    ],
)
def test_a_damaged_or_newer_bundle_gets_a_clear_error(bundle, pattern, damage, message):
    (path,) = bundle.glob(pattern)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(manifest.BundleError, match=message):
        dynamo_xla.load(bundle)


def test_a_manifest_saved_on_windows_still_loads(bundle):
    path = bundle / "manifest.json"
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert dynamo_xla.load(bundle).manifest["format_version"] == 2


def test_the_checked_in_version_1_bundle_loads():
    """Never export this bundle again: it stands for the ones that users have stored."""
    loaded = dynamo_xla.load(VERSION_1)
    with on_xla(executions=1):
        result = loaded(torch.tensor([[0, 1], [3, 3], [2, 0]]))
    assert result["sums"].tolist() == [[2, 4], [12, 14], [4, 6]]
    with pytest.raises(IndexError):
        loaded(torch.tensor([[0, 4]]))


@pytest.mark.parametrize("writer", ["0.10", "0.12"])
def test_bundles_from_the_oldest_and_the_newest_jax_load_without_its_deserialiser(
    writer, monkeypatch
):
    """There is one for each format. Both hold state, a draw, top-k and a call to LAPACK."""
    monkeypatch.delattr(jax.export, "deserialize")
    loaded = dynamo_xla.load(VERSION_1.with_name(f"bundle-v1-jax-{writer}"))
    ids = torch.tensor([[0, 5, 2, 2, 1]])
    x = torch.nn.functional.gelu(torch.linspace(-1, 1, 24).view(6, 4)[ids])
    factor = torch.linalg.cholesky(x[0].T @ x[0] + torch.eye(4))
    with on_xla(executions=2):
        for calls in (1, 2):
            assert_close(
                loaded(ids),
                (x[:, 1:].topk(2).values * calls, factor, x.amax(1), torch.ones(3).bool()),
            )


def test_a_program_out_of_this_jaxs_reach_names_the_one_that_wrote_it(bundle):
    content = manifest.read(bundle)
    assert content["written_by"]["jax"] == jax.__version__
    path = bundle / content["files"]["program"]["name"]
    path.write_bytes(path.read_bytes().replace(b"func_v", b"futu_v"))
    content["files"]["program"]["sha256"], content["written_by"]["jax"] = (
        manifest.digest(path),
        "9.1",
    )
    (bundle / "manifest.json").write_text(
        json.dumps(content | {"sha256": manifest.checksum(content)})
    )
    with pytest.raises(
        manifest.BundleError, match=r"jax 9.1 wrote.*Export the model again.*jax==9.1"
    ):
        dynamo_xla.load(bundle)
