"""transformers and peft, on tiny models with random weights."""

import copy
import pickle

import pytest
import torch
import transformers as hf

import dynamo_xla
from dynamo_xla import metrics
from dynamo_xla.integrations import generation
from tests import padding_helpers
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


def in_buckets(model):
    return dynamo_xla.bucketed(model, in_place=True)


def generate(model, length, new=12, **settings):
    prompt = torch.randint(1, 64, (1, length), generator=torch.Generator().manual_seed(length))
    return model.generate(prompt, max_new_tokens=new, do_sample=False, **settings)


@pytest.mark.parametrize("make", [llama, mistral])
@pytest.mark.slow
def test_generation_compiles_nothing_per_token_or_per_prompt(make):
    eager = make()
    ours = dynamo_xla.compile_generation(copy.deepcopy(eager))
    with on_xla(executions=16):  # enough to fill the sliding window
        assert torch.equal(generate(ours, 9, 16), generate(eager, 9, 16))
    with on_xla(executions=60, compiles=0):
        for length in (5, 14):
            assert torch.equal(
                *(generate(m, length, 30, repetition_penalty=1.3) for m in (ours, eager))
            )


@torch.no_grad()
@pytest.mark.slow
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


@pytest.mark.slow
def test_a_growing_cache_compiles_once_for_each_bucket():
    eager = llama()
    ours = copy.deepcopy(eager)
    ours.forward = torch.compile(ours.forward, backend="xla")
    with (
        padding_helpers.poisoned(),
        on_xla(executions=28, compiles=5),
    ):  # two exact ones, then 24, 32 and 48
        assert torch.equal(generate(ours, 17, 28), generate(eager, 17, 28))


def test_prompts_are_not_edited():
    eager = llama()
    ours, seen = dynamo_xla.compile_generation(copy.deepcopy(eager)), []
    settings = {"no_repeat_ngram_size": 2, "min_length": 12, "forced_eos_token_id": 5}
    with on_xla(executions=12):
        tokens = generate(ours, 9, logits_processor=[lambda t, s: seen.append(t) or s], **settings)
    assert torch.equal(tokens, generate(eager, 9, **settings))
    assert torch.equal(seen[0], tokens[:, :9])


@pytest.mark.slow
def test_warm_buckets_never_compile_again_in_any_mix():
    model = dynamo_xla.compile_generation(llama())
    mix = [(2, 5), (1, 20), (3, 200), (1, 16), (5, 40), (1, 300), (4, 5)]
    for compiles in (None, 0):
        with on_xla(executions=3 * len(mix), compiles=compiles):
            for shape in mix:
                model.generate(torch.randint(1, 64, shape), max_new_tokens=3, do_sample=False)


@pytest.mark.slow
def test_an_encoder_and_a_decoder_both_run_on_xla():
    sizes = {"d_model": 32, "d_ff": 48, "d_kv": 8, "num_layers": 1, "num_heads": 4}
    config = hf.T5Config(vocab_size=64, decoder_start_token_id=0, eos_token_id=None, **sizes)
    eager = hf.T5ForConditionalGeneration(config).eval()
    ours = dynamo_xla.compile_generation(copy.deepcopy(eager))
    with padding_helpers.poisoned(), on_xla(executions=1 + 6):
        assert torch.equal(generate(ours, 9, 6), generate(eager, 9, 6))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
@pytest.mark.slow
def test_a_copy_of_a_wrapped_model_has_its_own_weights(duplicate):
    twin, other = duplicate(dynamo_xla.compile_generation(llama())), llama()
    twin.load_state_dict(other.state_dict())
    with on_xla(executions=2):
        assert torch.equal(generate(twin, 5, 2), generate(other, 5, 2))


@pytest.mark.parametrize("wrap", [dynamo_xla.compile_generation, in_buckets])
def test_a_wrapped_model_can_be_exported(wrap, tmp_path):
    eager, ids = llama(use_cache=False), torch.randint(1, 64, (1, 5))
    dynamo_xla.export(wrap(copy.deepcopy(eager)), {"input_ids": ids}, tmp_path / "bundle")
    with on_xla(executions=1):
        logits = dynamo_xla.load(tmp_path / "bundle")(input_ids=ids)["logits"]
    assert_close(logits, eager(ids).logits, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("order", ["inside", "around"])
@pytest.mark.slow
def test_generation_with_peft(order):
    import peft

    def adapted(model):
        torch.manual_seed(1)
        lora = {"target_modules": ["q_proj"], "init_lora_weights": False}
        return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **lora)).eval()

    plain, wrap = llama(), dynamo_xla.compile_generation
    eager = adapted(copy.deepcopy(plain))
    ours = wrap(adapted(plain)) if order == "inside" else adapted(wrap(plain))
    with on_xla(executions=3):
        assert torch.equal(generate(ours, 5, 3), generate(eager, 5, 3))


def test_generate_says_so_if_it_bypasses_the_compiled_forward():
    model = dynamo_xla.compile_generation(llama())
    del model.forward
    with pytest.warns(dynamo_xla.XlaWarning, match="generate ran wholly in eager"):
        generate(model, 5, 2)
    assert metrics.snapshot().fallbacks == {"generate": 1}


@pytest.mark.slow
def test_buckets_change_no_loss_whatever_the_head_reads():
    sizes = {"vocab_size": 64, "n_embd": 32, "n_layer": 1, "n_head": 2, "initializer_range": 0.3}
    config = hf.GPT2Config(**sizes, pad_token_id=63, use_cache=False, num_labels=3)
    eager = hf.GPT2ForSequenceClassification(config).eval()
    ours = in_buckets(copy.deepcopy(eager))
    with padding_helpers.poisoned(), on_xla(executions=2, compiles=1):
        for shape in ((4, 7), (3, 12)):
            inputs = {"input_ids": torch.randint(63, shape), "labels": torch.rand(shape[0], 3)}
            assert_close(ours(**inputs).loss, eager(**inputs).loss)


@pytest.mark.slow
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


@pytest.mark.slow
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


@pytest.mark.slow
def test_gradient_checkpointing_recomputes_inside_one_execution():
    model, ids = llama(use_cache=False, attention_dropout=0.1).train(), torch.randint(64, (2, 32))

    def step(ids):
        model.zero_grad()
        model(input_ids=ids, labels=ids).loss.backward()

    (kept,) = dynamo_xla.explain(step, ids).graphs
    model.gradient_checkpointing_enable({"use_reentrant": False})
    (recomputed,) = dynamo_xla.explain(step, ids).graphs
    assert recomputed.hlo.count(" dot(") > kept.hlo.count(" dot(")


@pytest.mark.slow
def test_generation_returns_eagers_cache_and_attention_weights():
    eager = llama(attn_implementation="eager")
    ours, turns = dynamo_xla.compile_generation(copy.deepcopy(eager)), []
    with on_xla():
        for model in (ours, eager):
            first = generate(model, 9, 2, return_dict_in_generate=True)
            longer = torch.cat([first.sequences, torch.arange(1, 60).repeat(1, 3)], 1)
            second = model.generate(longer, past_key_values=first.past_key_values, max_new_tokens=2)
            seen = generate(model, 5, 1, return_dict_in_generate=True, output_attentions=True)
            turns.append((second, seen.attentions))
    assert_close(*turns)


@pytest.mark.slow
def test_a_padded_batch_generates_with_a_growing_cache():
    eager, prompts = llama(), torch.randint(1, 64, (2, 6))
    ours, prompts[1, :3] = copy.deepcopy(eager), 0
    ours.forward = torch.compile(ours.forward, backend="xla")
    settings = {"attention_mask": prompts.ne(0).long(), "max_new_tokens": 7}
    with on_xla(executions=7):
        assert torch.equal(ours.generate(prompts, **settings), eager.generate(prompts, **settings))


@pytest.mark.slow
def test_short_prompts_of_a_deep_model_need_one_graph(monkeypatch):
    monkeypatch.setattr(generation, "_DEEP", 1)
    monkeypatch.setattr(generation, "_TRACE_IN_TOKENS", 30)
    eager, settings = llama(), {"max_new_tokens": 3, "min_new_tokens": 3, "do_sample": False}
    ours = dynamo_xla.compile_generation(copy.deepcopy(eager))

    def generates_in(executions, length, compiles=None):
        prompt = torch.randint(3, 30, (2, length))
        mask = torch.ones_like(prompt).index_put(
            (torch.tensor(0), torch.tensor(0)), torch.tensor(0)
        )
        with on_xla(executions, compiles):
            actual = ours.generate(prompt, attention_mask=mask, **settings)
        assert torch.equal(actual, eager.generate(prompt, attention_mask=mask, **settings))

    generates_in(7 + 2, 7, compiles=1)
    traced = metrics.snapshot().tracing_seconds
    generates_in(9 + 2, 9, compiles=0)
    assert metrics.snapshot().tracing_seconds == traced > 0
    for model in (ours, eager):  # a patch is seen
        model.model.layers[0].mlp.forward = torch.sin
    generates_in(5 + 2, 5, compiles=1)
    with ours.lm_head.register_forward_hook(lambda *_: None):  # a hook gets the whole prompt
        generates_in(3, 5)
    generates_in(3, 12)  # by now a graph for prompts has paid
