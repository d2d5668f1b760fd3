import pytest

import dynamo_xla
from dynamo_xla.cli import main
from tests import serving_helpers
from tests.helpers import on_xla

TAGGER = f"{serving_helpers.__file__}:tagger"


def test_run_checks_the_built_in_model_and_prints_both_speeds(capsys):
    with on_xla():
        assert main(["run"]) == 0
    printed = capsys.readouterr().out
    assert all(part in printed for part in ("match eager", "Eager:", "XLA:"))


def test_explain_writes_a_page_and_checks(tmp_path, capsys):
    assert main(["explain", TAGGER, "--check", "--html", str(tmp_path / "page.html")]) == 0
    printed = capsys.readouterr().out
    assert "1 XLA graph, 0 breaks, 0 fallbacks" in printed and "Every op agrees" in printed
    assert "StableHLO" in (tmp_path / "page.html").read_text()


@pytest.mark.slow
def test_export_makes_batch_and_length_of_a_hugging_face_folder_symbolic(tmp_path):
    import torch
    import transformers as hf

    config = hf.BertConfig(
        vocab_size=8, hidden_size=8, num_hidden_layers=1, num_attention_heads=2, intermediate_size=8
    )
    model = hf.BertModel(config).eval()
    model.save_pretrained(tmp_path / "bert")
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a"]
    hf.BertTokenizer({word: i for i, word in enumerate(words)}).save_pretrained(tmp_path / "bert")
    assert main(["export", str(tmp_path / "bert"), str(tmp_path / "bundle")]) == 0
    ids = torch.tensor([[2, 5, 3]] * 3)
    inputs = {"input_ids": ids, "token_type_ids": ids * 0, "attention_mask": (ids > 2).long()}
    with on_xla():
        actual = dynamo_xla.load(tmp_path / "bundle")(**inputs)
    torch.testing.assert_close(actual["pooler_output"], model(**inputs).pooler_output)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("./nowhere", "There is no folder"),
        ("nowhere.py:make", "There is no file"),
        (serving_helpers.__file__, "Name the function"),
        (f"{serving_helpers.__file__}:missing", "has no function 'missing'"),
        (f"{serving_helpers.__file__}:Tagger", "must return (module, example_inputs)"),
        ("not a name", "Cannot load 'not a name'"),
        ("tests", "no config.json"),
    ],
)
def test_a_wrong_model_gets_one_line(model, message, capsys):
    assert main(["run", model]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_remote_code_needs_the_flag(tmp_path, capsys):
    (tmp_path / "config.json").write_text(
        '{"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}'
    )
    (tmp_path / "own.py").write_text("raise SystemExit('the code ran')")
    assert main(["serve", str(tmp_path)]) == 1
    assert "--trust-remote-code" in capsys.readouterr().err
