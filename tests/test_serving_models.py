"""Encoder-decoders, recurrent decoders and adapters through HTTP, against eager `generate`."""

from concurrent.futures import ThreadPoolExecutor

import peft
import pytest
import torch
import transformers as hf

from dynamo_xla.model import ModelError
from dynamo_xla.models.loader import load_for_serving
from tests import tiny_models
from tests.helpers import on_xla
from tests.serving_helpers import in_process
from tests.test_serving_engine import SERVED

PROMPTS = ["a", "The quick brown fox", "x" * 31, "jumps over the lazy dog " * 3]


def completed(client, prompt):
    response = client.post(
        "/v1/completions", json={"prompt": prompt, "max_tokens": 12, "temperature": 0}
    )
    assert response.status_code == 200, response.text
    return response.json()


def require_eagers_texts(folder, model):
    tokenizer = tiny_models.byte_tokenizer()
    with in_process(folder, "--slots=3") as client, ThreadPoolExecutor(4) as pool, on_xla():
        answers = [*pool.map(lambda prompt: completed(client, prompt), PROMPTS * 2)]
    for prompt, answer in zip(PROMPTS * 2, answers, strict=True):
        ids = tokenizer(prompt, return_tensors="pt").input_ids
        tokens = model.generate(
            input_ids=ids, attention_mask=torch.ones_like(ids), max_new_tokens=12
        )[0]
        new = tokens[1 if model.config.is_encoder_decoder else ids.shape[1] :]
        assert answer["choices"][0]["text"] == tokenizer.decode(new, skip_special_tokens=True)
        assert answer["usage"]["prompt_tokens"] == ids.shape[1]
    assert len({answer["choices"][0]["text"] for answer in answers}) > 1


@pytest.mark.slow
@pytest.mark.parametrize("family", ["t5", "bart"])
def test_encoder_decoders(tmp_path, family):
    folder = tiny_models.translator(tmp_path, family)
    require_eagers_texts(folder, hf.AutoModelForSeq2SeqLM.from_pretrained(folder))


@pytest.mark.slow
def test_a_recurrent_state_is_reused_only_whole(tmp_path):
    sizes = tiny_models.SIZES | SERVED["lfm2"] | {"vocab_size": 258, "num_hidden_layers": 2}
    model = hf.Lfm2ForCausalLM(hf.Lfm2Config(**sizes, initializer_range=0.3, eos_token_id=1)).eval()
    for part in (model, tokenizer := tiny_models.byte_tokenizer()):
        part.save_pretrained(tmp_path)
    first = [*range(5, 40)]
    whole = model.generate(torch.tensor([first]), max_new_tokens=12)[0].tolist()
    with in_process(tmp_path, "--slots=2", "--context=200", "--share-prefixes") as client:
        for prompt, cached in ((first, 0), ([*whole, 7], len(whole) - 1), ([*first, 7], 0)):
            answer = completed(client, prompt)
            expected = model.generate(torch.tensor([prompt]), max_new_tokens=12)[0, len(prompt) :]
            assert answer["usage"]["prompt_tokens_details"]["cached_tokens"] == cached
            assert answer["choices"][0]["text"] == tokenizer.decode(
                expected, skip_special_tokens=True
            )


@pytest.fixture
def adapted(tmp_path):
    base = hf.AutoModelForCausalLM.from_pretrained(tiny_models.chat(tmp_path / "base"))
    model = peft.get_peft_model(
        base, peft.LoraConfig(init_lora_weights=False, lora_alpha=64)
    ).eval()
    model.save_pretrained(tmp_path / "adapter")
    return model


@pytest.mark.slow
def test_an_adapter_is_merged_with_its_base(tmp_path, adapted):
    require_eagers_texts(tmp_path / "adapter", adapted)


def test_an_adapter_without_its_weights_is_refused(tmp_path, adapted):
    config = peft.PeftConfig.from_pretrained(folder := tmp_path / "adapter")
    config.target_modules.add("k_proj")
    config.save_pretrained(folder)
    with pytest.raises(ModelError, match="missing adapter keys"):
        load_for_serving(
            str(folder), trust_remote_code=False, dtype=None, quantize=None, device=None
        )
