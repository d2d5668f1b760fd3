"""GGUF files, against transformers' own loader, which dequantises them."""

import itertools
import logging

import gguf
import huggingface_hub
import numpy as np
import pytest
import torch
import transformers as hf

from dynamo_xla.block_formats import FORMATS
from dynamo_xla.integrations import gguf_files
from dynamo_xla.model import ModelError
from dynamo_xla.models.loader import load_for_serving
from tests import tiny_models
from tests.helpers import on_xla
from tests.serving_helpers import in_process

WIDTH, TYPES = 256, gguf.GGMLQuantizationType
IDS = torch.arange(3, 33)[None]
FAMILIES = {"llama": {}, "qwen2": {}, "qwen3": {}, "gemma2": {"query_pre_attn_scalar": 256}}


def write(path, architecture="llama", kinds=FORMATS, extra=()):
    """A model of one layer with random weights, whose matrices take these types in turn."""
    sizes = {"hidden_size": WIDTH, "intermediate_size": WIDTH, "head_dim": 128, "vocab_size": 258}
    heads = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}
    model = hf.AutoModelForCausalLM.from_config(
        hf.AutoConfig.for_model(architecture, **sizes, **heads)
    )
    writer, tokenizer = gguf.GGUFWriter(path, architecture), tiny_models.byte_tokenizer()
    numbers = {"context_length": 200, "embedding_length": WIDTH, "block_count": 1, "head_count": 2}
    numbers |= {"feed_forward_length": WIDTH, "head_count_kv": 1, "key_length": 128}
    numbers |= {"layer_norm_rms_eps": 1e-5, "rope_freq_base": 500.0, "bos_token_id": 0}
    texts = {"tokenizer_model": "gpt2", "chat_template": tiny_models.TEMPLATE, "eos_token_id": 1}
    texts |= {"token_list": [*tokenizer.convert_ids_to_tokens(range(257)), "ab"]}
    texts |= {"token_types": [3, 3, *[1] * 256], "token_merges": ["a b"], "add_bos_token": True}
    for name, value in (numbers | texts).items():
        getattr(writer, f"add_{name}")(value)
    own = next(x for x, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names, generator, turns = (
        gguf.get_tensor_name_map(own, 1),
        np.random.default_rng(0),
        itertools.cycle(kinds),
    )
    for name, weight in model.named_parameters():
        values, kind = generator.uniform(0.1, 0.3, weight.shape).astype(np.float32), "F32"
        if weight.dim() == 2 and (kind := next(turns)) in FORMATS:
            values = tiny_models.random_blocks(
                kind, len(weight), WIDTH // FORMATS[kind].size, generator
            )
        elif weight.dim() == 2:
            values = gguf.quantize(values - 0.2, TYPES[kind])
        writer.add_tensor(names.get_name(name, [".weight", ".bias"]), values, raw_dtype=TYPES[kind])
    for name, values in extra:
        writer.add_tensor(name, values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def loaded(spec, quantize=None):
    return load_for_serving(
        str(spec), trust_remote_code=False, dtype=None, quantize=quantize, device=None
    )


def reference(path):
    return hf.AutoModelForCausalLM.from_pretrained(path.parent, gguf_file=path.name)


@pytest.mark.parametrize("architecture", FAMILIES)
@torch.no_grad()
def test_weights_stay_as_narrow_as_in_the_file(tmp_path, architecture):
    model = loaded(path := write(tmp_path / "m.gguf", architecture))
    sizes = {x.data_ptr(): x.nbytes for x in model.function.state_dict().values()}
    assert sum(sizes.values()) < 1.02 * path.stat().st_size
    actual, expected = model.function(IDS).logits, reference(path)(IDS).logits
    assert (actual - expected).norm() < 0.05 * expected.norm()
    assert model.tokenizer("ab</s>").input_ids == [0, 257, 1] and model.task.end_tokens == {1}


@torch.no_grad()
def test_other_types_are_widened_and_the_log_says_so(tmp_path, caplog):
    path = write(tmp_path / "m.gguf", kinds=["TQ2_0", "F16", "BF16"])
    with caplog.at_level(logging.WARNING):
        model = loaded(tmp_path).function
    assert "3 tensors of type TQ2_0 are widened" in caplog.text
    torch.testing.assert_close(model(IDS).logits, reference(path)(IDS).logits)


def test_llama_3s_rope_factors_count(tmp_path):
    factors = np.linspace(1, 8, 64, dtype=np.float32)
    paths = (
        write(tmp_path / "a.gguf"),
        write(tmp_path / "b.gguf", extra=[("rope_freqs.weight", factors)]),
    )
    plain, scaled = (loaded(path).function.model.rotary_emb.inv_freq for path in paths)
    torch.testing.assert_close(plain / scaled, torch.tensor(factors))


@pytest.mark.slow
def test_a_file_is_served_with_its_template(tmp_path):
    model, messages = (
        loaded(path := write(tmp_path / "m.gguf")),
        [{"role": "user", "content": "Hi"}],
    )
    given = model.tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_tensors="pt"
    )
    expected = reference(path)(**given).logits[0, -1].log_softmax(0).topk(3).values.tolist()
    body = {"messages": messages, "max_tokens": 2, "logprobs": True, "top_logprobs": 3}
    with in_process(path, "--slots=1") as client, on_xla(compiles=0):
        (choice,) = client.post("/v1/chat/completions", json=body).json()["choices"]
    top = [each["logprob"] for each in choice["logprobs"]["content"][0]["top_logprobs"]]
    assert top == pytest.approx(expected, abs=0.1)


def test_a_bad_file_names_its_cause(tmp_path):
    whole = write(tmp_path / "m.gguf").read_bytes()
    surplus = write(
        tmp_path / "m.gguf", extra=[("blk.9.what.weight", np.ones(2, np.float32))]
    ).read_bytes()
    for cause, content in {
        "is cut short": whole[:-1000],
        "magic": b"<html>" + whole,
        "is damaged": whole[:300],
        "Download it again": b"",
        "architecture xxxxx": whole.replace(b"llama", b"xxxxx"),
        "no tensor for model.norm": whole.replace(b"output_norm", b"output_nrom"),
        "no place for blk.9": surplus,
    }.items():
        (path := tmp_path / "bad.gguf").write_bytes(content)
        with pytest.raises(ModelError, match=cause):
            loaded(path)
    with pytest.raises(ModelError, match="Leave out --quantize"):
        loaded(tmp_path / "m.gguf", "int4")
    with pytest.raises(ModelError, match="no file"):
        loaded(tmp_path / "absent.gguf")


def test_a_file_is_chosen_from_a_repository(monkeypatch):
    names = ["README.md", "m-f16.gguf", "m-Q8_0.gguf", "m-q4_k_m.gguf", "mmproj-Q4_K_M.gguf"]
    monkeypatch.setattr(huggingface_hub, "list_repo_files", lambda repository: names)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda *parts: "/".join(parts))
    for spec, expected in {
        "a/m-GGUF": "a/m-GGUF/m-q4_k_m.gguf",
        "a/m:Q8_0": "a/m/m-Q8_0.gguf",
        "a/m/m-f16.gguf": "a/m/m-f16.gguf",
        "a/m": "None",
    }.items():
        assert str(gguf_files.find(spec)) == expected
    with pytest.raises(ModelError, match=r"Name one of .* m-Q8_0\.gguf"):
        gguf_files.find("a/m:Q2_K")
