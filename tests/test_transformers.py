"""transformers and peft, on tiny models with random weights."""

import copy

import pytest
import torch
import transformers as hf

import dynamo_xla
from dynamo_xla import metrics
from tests.helpers import assert_close, on_xla

SIZES = {
    "vocab_size": 64,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}
DECODER = SIZES | {
    "num_key_value_heads": 2,
    "pad_token_id": 0,
    "eos_token_id": None,
    "initializer_range": 0.3,
}


def llama(**settings):
    return hf.LlamaForCausalLM(hf.LlamaConfig(**DECODER, **settings)).eval()


def mistral():
    return hf.MistralForCausalLM(hf.MistralConfig(**DECODER, sliding_window=20)).eval()


def generate(model, length, new=12, **settings):
    prompt = torch.randint(1, 64, (1, length), generator=torch.Generator().manual_seed(length))
    return model.generate(prompt, max_new_tokens=new, do_sample=False, **settings)


@pytest.mark.parametrize("make", [llama, mistral])
def test_generation_compiles_nothing_per_token_or_per_prompt(make):
    eager = make()
    ours = dynamo_xla.compile_generation(copy.deepcopy(eager))
    with on_xla(executions=12):
        assert torch.equal(generate(ours, 9), generate(eager, 9))
    with on_xla(executions=60, compiles=0):
        for length in (5, 14):
            assert torch.equal(
                *(generate(m, length, 30, repetition_penalty=1.3) for m in (ours, eager))
            )


@torch.no_grad()
def test_the_cache_is_updated_in_place():
    eager = llama()
    model, token = dynamo_xla.compile_generation(copy.deepcopy(eager)), torch.tensor([[5]])
    ours, theirs = (hf.StaticCache(model.config, max_cache_len=8192) for _ in range(2))
    for each, cache in ((model, ours), (eager, theirs)):
        generate(each, 9, 4, past_key_values=cache)
    held = [x for layer in ours.layers for x in (layer.keys, layer.values)]
    addresses = [x.data_ptr() for x in held]
    metrics.reset()
    with on_xla(executions=1):
        model(token, past_key_values=ours)
    eager(token, past_key_values=theirs)
    assert_close(held, [x for layer in theirs.layers for x in (layer.keys, layer.values)])
    assert [x.data_ptr() for x in held] == addresses
    assert metrics.snapshot().bytes_copied < held[0].nbytes
    (graph,) = dynamo_xla.explain(model.forward, token, past_key_values=ours).graphs
    assert graph.scratch_bytes < held[0].nbytes  # so XLA makes no copy of its own either


def test_a_growing_cache_stays_correct_and_one_warning_names_the_remedy():
    eager = llama()
    ours = copy.deepcopy(eager)
    ours.forward = torch.compile(ours.forward, backend="xla")
    with (
        pytest.warns(dynamo_xla.XlaWarning, match="compile_generation") as caught,
        on_xla(executions=10),
    ):
        assert torch.equal(generate(ours, 5, 10), generate(eager, 5, 10))
    assert sum(w.category is dynamo_xla.XlaWarning for w in caught) == 1


def test_trainer_with_buckets(tmp_path):
    config = hf.BertConfig(**SIZES, hidden_dropout_prob=0, attention_probs_dropout_prob=0)
    eager = hf.BertForSequenceClassification(config)
    ours = dynamo_xla.bucketed(copy.deepcopy(eager), sizes=[16], in_place=True)
    data = [
        {"input_ids": [3 + i] * (4 + i), "attention_mask": [1] * (4 + i), "labels": i % 2}
        for i in range(4)
    ]
    settings = {
        "per_device_train_batch_size": 1,
        "num_train_epochs": 1,
        "optim": "sgd",
        "learning_rate": 0.1,
    }
    arguments = hf.TrainingArguments(
        tmp_path, save_strategy="no", report_to=[], use_cpu=True, **settings
    )
    hf.Trainer(eager, arguments, train_dataset=data).train()
    with on_xla(executions=8, compiles=2):
        hf.Trainer(ours, arguments, train_dataset=data).train()
    assert_close(ours.state_dict(), eager.state_dict())


def test_lora_trains_as_one_execution_and_merging_is_seen():
    import peft

    eager = peft.get_peft_model(llama(), peft.LoraConfig(target_modules=["q_proj", "v_proj"]))
    ours, ids = copy.deepcopy(eager), torch.randint(64, (2, 7))

    def step(model, optimizer, ids):
        optimizer.zero_grad()
        model(input_ids=ids, labels=ids).loss.backward()
        optimizer.step()

    compiled = dynamo_xla.compile(step, full_graph=True)
    runs = [(model, torch.optim.SGD(model.parameters(), 0.1)) for model in (ours, eager)]
    with on_xla(executions=2, compiles=1):
        for _ in range(2):
            compiled(*runs[0], ids), step(*runs[1], ids)
    assert_close(ours.state_dict(), eager.state_dict())
    ours.merge_adapter()
    with torch.no_grad(), on_xla(executions=1):
        actual = torch.compile(ours, backend="xla")(input_ids=ids).logits
        assert_close(actual, eager(input_ids=ids).logits, rtol=1e-4, atol=1e-4)


def test_gradient_checkpointing_recomputes_inside_one_execution():
    model, ids = llama(use_cache=False, attention_dropout=0.1).train(), torch.randint(64, (2, 32))

    def step(ids):
        model.zero_grad()
        model(input_ids=ids, labels=ids).loss.backward()

    (kept,) = dynamo_xla.explain(step, ids).graphs
    model.gradient_checkpointing_enable({"use_reentrant": False})
    (recomputed,) = dynamo_xla.explain(step, ids).graphs
    assert recomputed.hlo.count(" dot(") > kept.hlo.count(" dot(")
