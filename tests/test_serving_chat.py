"""Generation through a server process and the stock openai client, against eager `generate`."""

import json
import random
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import openai
import pytest
import torch
import transformers as hf
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from dynamo_xla.serving.generate.replies import Delta
from dynamo_xla.serving.generate.sampling import Logprobs
from dynamo_xla.serving.generate.sequence import TokenOutput
from dynamo_xla.serving.http.completion_answers import CompletionForm
from dynamo_xla.serving.http.completion_requests import CompletionRequest
from tests import tiny_models
from tests.serving_helpers import conforming, in_process, serve

CHAT = "/v1/chat/completions"
HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny_models.chat(tmp_path_factory.mktemp("chat"))


@pytest.fixture(scope="module")
def server(folder, tmp_path_factory):
    with serve(tmp_path_factory.mktemp("server"), folder, "--slots=4") as started:
        yield started.ready()


@pytest.fixture(scope="module")
def client(server):
    with openai.OpenAI(base_url=f"http://{server.address}/v1", api_key="-", max_retries=0) as made:
        yield made


@pytest.fixture(scope="module")
def tokenizer(folder):
    return hf.AutoTokenizer.from_pretrained(folder)


@pytest.fixture(scope="module")
def model(folder):
    return hf.AutoModelForCausalLM.from_pretrained(folder)


@pytest.fixture(scope="module")
def eager(model, tokenizer):
    def answer(messages, count, **settings):
        given = tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_tensors="pt"
        )
        tokens = model.generate(**given, max_new_tokens=count, do_sample=False, **settings)
        return tokenizer.decode(tokens[0, given.input_ids.shape[1] :], skip_special_tokens=True)

    return answer


def ask(client, messages=HELLO, max_tokens=20, temperature=0, extra=None, **settings):
    settings |= {"max_tokens": max_tokens, "temperature": temperature, "extra_body": extra}
    return client.chat.completions.create(model="m", messages=messages, **settings)


def text_of(answer):
    return answer.choices[0].message.content


def events(server, path, body):
    with server.connect() as connection:
        connection.request("POST", path, json.dumps(body))
        response = connection.getresponse()
        assert response.getheader("Content-Type").startswith("text/event-stream")
        *found, last, rest = response.read().decode().split("\n\n")
    assert (last, rest) == ("data: [DONE]", "")
    return [json.loads(each.removeprefix("data: ")) for each in found]


def test_greedy_text_is_eagers_whatever_else_is_in_the_batch(server, client, eager):
    choose = random.Random(0)
    lengths = [1, 45, 46, 47, 110, 111, 300, *(choose.randrange(200) for _ in range(13))]
    asked = [
        (
            [{"role": "user", "content": "".join(choose.choices("abc d", k=n))}],
            choose.randint(1, 40),
        )
        for n in lengths
    ]
    steps, rows = server.metric("batch_size_count"), server.metric("batch_size_sum")
    with ThreadPoolExecutor(8) as pool:
        answers = list(pool.map(lambda pair: text_of(ask(client, *pair)), asked))
    assert answers == [eager(*pair) for pair in asked]
    assert server.metric("batch_size_sum") - rows > server.metric("batch_size_count") - steps
    assert server.metric("compiles_total") == 5 and server.metric("fallbacks_total") == 0
    assert server.metric("time_to_first_token_seconds_count") >= len(asked)


def test_a_whole_answer_and_the_list_of_models(server, client, tokenizer):
    body = {"messages": HELLO, "max_completion_tokens": 5, "n": 2, "seed": 1, "unknown": 1}
    answer = ChatCompletion.model_validate(server.request(CHAT, body)[1], strict=True)
    assert [(c.index, c.finish_reason) for c in answer.choices] == [(0, "length"), (1, "length")]
    one_start_token = 1 + len("[user]Hello[assistant]")
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (one_start_token, 10)
    assert [each.id for each in client.models.list()] == [client.models.retrieve("m").id] == ["m"]
    with pytest.raises(openai.NotFoundError):
        client.chat.completions.create(model="other", messages=HELLO)


def test_a_stream_has_the_role_first_whole_characters_and_usage_last(server, tokenizer):
    # The penalty makes these four bytes take turns, in the order of their biases.
    tokens = tokenizer("😀", add_special_tokens=False).input_ids
    bias = {str(token): 100 for token in tokens}
    body = {"messages": HELLO, "max_tokens": 200, "seed": 3, "temperature": 2, "logit_bias": bias}
    body |= {"frequency_penalty": 2}
    whole = server.request(CHAT, body)[1]["choices"][0]["message"]["content"]
    found = events(server, CHAT, body | {"stream": True, "stream_options": {"include_usage": True}})
    first, *middle, end, usage = (ChatCompletionChunk.model_validate(x, strict=True) for x in found)
    assert first.choices[0].delta.role == "assistant" and end.choices[0].finish_reason == "length"
    assert "".join(each.choices[0].delta.content for each in middle) == whole
    assert any(ord(character) > 0xFFFF for character in whole)
    assert usage.choices == [] and usage.usage.completion_tokens == 200


def test_a_seed_repeats_and_filters_narrow_the_choice(client):
    def sampled(seed, **settings):
        return text_of(ask(client, temperature=1.5, seed=seed, **settings))

    with ThreadPoolExecutor(6) as pool:
        texts = list(pool.map(sampled, [7, 8, 7, 9, 7, -1]))
    assert texts[0] == texts[2] == texts[4] == sampled(7) and len(set(texts)) == 4
    greedy = text_of(ask(client))
    for only_the_best in ({"top_k": 1}, {"top_p": 0}, {"min_p": 1}):
        assert sampled(1, extra=only_the_best) == greedy


def test_stop_strings_end_tokens_and_penalties(client, eager, model):
    whole = text_of(ask(client, max_tokens=60))
    stop = next(whole[i : i + 2] for i in range(5, 60) if whole[i : i + 2].isascii())
    choice = ask(client, max_tokens=60, stop=["never", stop]).choices[0]
    assert (choice.message.content, choice.finish_reason) == (whole[: whole.find(stop)], "stop")
    ended = ask(client, logit_bias={"1": 100}).choices[0]
    assert (ended.message.content, ended.finish_reason) == ("", "stop")
    penalised = text_of(ask(client, max_tokens=60, extra={"repetition_penalty": 5}))
    assert penalised == eager(HELLO, 60, repetition_penalty=5.0) != whole

    def by_openais_formula(tokens, scores):
        counts = tokens[0, 23:].bincount(minlength=258)
        return scores - 1.5 * counts - 2 * (counts > 0)

    expected = eager(HELLO, 60, logits_processor=[by_openais_formula])
    answer = ask(client, max_tokens=60, frequency_penalty=1.5, presence_penalty=2)
    assert text_of(answer) == expected != whole


def test_logprobs_are_the_models_and_their_bytes_are_the_text(client, model, tokenizer):
    choice = ask(client, logprobs=True, top_logprobs=3).choices[0]
    entries = choice.logprobs.content
    joined = bytes(byte for entry in entries for byte in entry.bytes)
    assert joined.decode(errors="replace") == choice.message.content
    given = tokenizer.apply_chat_template(HELLO, add_generation_prompt=True, return_tensors="pt")
    expected = model(**given).logits[0, -1].log_softmax(0).topk(3).values.tolist()
    assert [x.logprob for x in entries[0].top_logprobs] == pytest.approx(expected, abs=1e-4)


def test_completions(server, client, model, tokenizer):
    prompts = ["Once", "Twice upon"]
    settings = {"model": "m", "prompt": prompts, "temperature": 0}
    answer = client.completions.create(**settings, echo=True)
    for prompt, choice in zip(prompts, answer.choices, strict=True):
        tokens = model.generate(**tokenizer(prompt, return_tensors="pt"), max_new_tokens=16)
        assert choice.text == tokenizer.decode(tokens[0], skip_special_tokens=True)
    texts = [*prompts]
    for chunk in client.completions.create(**settings, stream=True, logprobs=1):
        texts[chunk.choices[0].index] += chunk.choices[0].text
        assert len(chunk.choices[0].logprobs.tokens) == 1
    assert texts == [choice.text for choice in answer.choices]


def test_earlier_turns_are_not_read_again(client, eager):
    turns = [{"role": "system", "content": "Be brief. " * 30}, *HELLO]
    first = ask(client, turns)
    ask(client, [{"role": "user", "content": "Another conversation"}])
    turns += [{"role": "assistant", "content": text_of(first)}, {"role": "user", "content": "Why?"}]
    second = ask(client, turns)
    assert second.usage.prompt_tokens_details.cached_tokens >= first.usage.prompt_tokens
    assert text_of(second) == eager(turns, 20)


def test_a_partial_prefix_is_shared_only_under_one_key(client, eager):
    def cached(text, **fields):
        turns = [{"role": "user", "content": "The PIN is " + text}]
        answer = ask(client, turns, extra=fields)
        assert text_of(answer) == eager(turns, 20)
        return answer.usage.prompt_tokens_details.cached_tokens

    assert [cached("4821"), cached("4800")] == [0, 0]
    for name in ("prompt_cache_key", "cache_salt"):
        counts = [cached(name[0] + end, **{name: "k"}) for end in "ab"]
        assert counts[1] == len("_[user]The PIN is _")


def test_fields_of_vllm_are_obeyed(server, client, tokenizer):
    def answer(**fields):
        status, found = server.request(CHAT, {"messages": HELLO, "temperature": 0} | fields)
        assert status == 200, found
        usage, (choice,) = found["usage"], found["choices"]
        return usage["prompt_tokens"], usage["completion_tokens"], choice["message"]["content"]

    start, end = ({"logit_bias": {token: 100}, "max_tokens": 3.0} for token in "01")
    assert answer(**start) == (23, 3, "")
    assert answer(**start, skip_special_tokens=False) == (23, 3, "<s>" * 3)
    assert answer(**start, stop="<s>")[1] == answer(**start, stop_token_ids=[0.0])[1] == 1
    assert [answer(**end)[1], answer(**end, min_tokens=1)[1]] == [1, 2]
    assert answer(**end, ignore_eos=True)[1] == 3
    assert answer(**end, add_generation_prompt=False)[0] == 12
    assert answer(**end, continue_final_message=True)[0] == 12
    assert answer(**end, add_special_tokens=True)[0] == 24
    assert answer(**end, truncate_prompt_tokens=5)[0] == 5
    assert ask(client, max_tokens=1)._request_id
    assert ask(client, max_tokens=1, extra_headers={"X-Request-Id": "r-1"})._request_id == "r-1"


def test_offsets_are_places_in_the_text_and_twins_keep_the_likelier_value(client, tokenizer):
    bias = dict.fromkeys(map(str, tokenizer.encode("ab")), 100)  # with the hidden start token
    settings = {"logit_bias": bias, "frequency_penalty": 2, "temperature": 0, "max_tokens": 40}
    (choice,) = client.completions.create(model="m", prompt="x", logprobs=1, **settings).choices
    places = [*zip(choice.logprobs.tokens, choice.logprobs.text_offset, strict=True)]
    assert {token for token, _ in places} == {"<s>", "a", "b"}
    assert all(choice.text[at] == token for token, at in places if token != "<s>")
    twins = Logprobs(5, -3.0, [(4, -1.0), (5, -3.0)], 0)
    vocabulary = SimpleNamespace(bytes_of=lambda token: b"a")
    form = CompletionForm(vocabulary, "m", CompletionRequest(prompt="x", logprobs=2), [""])
    (chunk,) = form.added(0, TokenOutput(Delta("a"), [twins], None))
    assert chunk["logprobs"]["top_logprobs"] == [{"a": -1.0}]


@pytest.mark.slow
def test_the_models_own_ends_and_greediness_count_and_waiting_is_no_timeout(tmp_path, tokenizer):
    folder = tiny_models.chat(tmp_path)
    (letter,) = tokenizer.encode("q", add_special_tokens=False)
    hf.GenerationConfig(eos_token_id=0, stop_strings=["qq"], do_sample=False).save_pretrained(
        folder
    )
    with in_process(folder, "--slots=1", "--timeout=0.5") as client:

        def answer(**fields):
            response = client.post(CHAT, json={"messages": HELLO, "max_tokens": 20} | fields)
            assert response.status_code == 200, response.text
            return response.json()["usage"]["completion_tokens"], response.json()["choices"]

        assert [answer(logit_bias={token: 100})[0] for token in (0, 1, letter)] == [1, 1, 2]
        assert answer() == answer(temperature=0)
        long = {"max_tokens": 1900, "min_tokens": 1900}
        with ThreadPoolExecutor(6) as pool:
            assert [*pool.map(lambda _: answer(**long)[0], range(6))] == [1900] * 6


@pytest.mark.parametrize("stream", [False, True])
def test_a_hang_up_frees_its_slots(server, stream):
    body = {"messages": HELLO, "n": 64, "stream": stream, "logit_bias": {"1": -100}}
    tokens = server.metric("time_per_token_seconds_count")
    with server.connect() as connection:
        connection.request("POST", CHAT, json.dumps(body))
        server.wait_for(lambda: server.metric("slots_in_use") == 4, 30)
    server.wait_for(lambda: server.metric("slots_in_use") == 0, 30)
    assert server.metric("time_per_token_seconds_count") - tokens < 4 * 1900
    server.wait_for(lambda: server.metric("requests_in_progress") == 0, 30)


BAD = {
    '"tools.0.function"': {"tools": [{"type": "function"}]},
    '"response_format"': {"response_format": {"type": "json_schema"}},
    "'image_url'": {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]},
    '"messages.0.role"': {"messages": [{"role": "function", "content": ""}]},
    "surrogate": {"messages": [{"role": "user", "content": "\ud800"}]},
    "system comes first": {"messages": [*HELLO, {"role": "system", "content": ""}]},
    "3018 tokens and the answer up to 1, but the context holds 2000": {
        "messages": [{"role": "user", "content": "a" * 3000}]
    },
    "23 tokens and the answer up to 1990": {"max_tokens": 1990},
    '"temperature"': {"temperature": "hot"},
    '"n"': {"n": 1.5},
    '"documents"': {"documents": [{"text": "a"}]},
    '"prompt_logprobs"': {"prompt_logprobs": 0},
    '"reasoning_effort"': {"reasoning_effort": "high"},
    "from 0 to 257": {"logit_bias": {"258": 1}},
    '"top_logprobs"': {"top_logprobs": 2},
}


@pytest.mark.parametrize("cause", BAD)
def test_bad_input_gets_a_400_that_names_the_cause(server, cause):
    status, answer = server.request(CHAT, {"messages": HELLO, "stream": True} | BAD[cause])
    assert status == 400 and cause in answer["error"]["message"]


@pytest.mark.slow
def test_the_tensor_route_still_gives_logits(server, model):
    ids = {"name": "input_ids", "datatype": "INT64", "shape": [1, 3], "data": [0, 5, 9]}
    (output,) = server.request("/v2/models/m/infer", {"inputs": [ids]})[1]["outputs"]
    expected = model(torch.tensor([[0, 5, 9]])).logits.detach().flatten()
    torch.testing.assert_close(torch.tensor(output["data"]), expected, rtol=1e-4, atol=1e-4)


def test_echo_scores_the_prompt(server, model, tokenizer):
    ids = tokenizer("Once upon a time, é").input_ids
    body = {"prompt": [ids], "echo": True, "logprobs": 1, "max_tokens": 0}
    expected = model(torch.tensor([ids])).logits[0].log_softmax(1)[range(len(ids) - 1), ids[1:]]
    for most in (0, 0, 2):  # the later ones must not take the prompt from the cache
        answer = server.request("/v1/completions", body | {"max_tokens": most})[1]
        ((choice,), usage) = answer["choices"], answer["usage"]
        first, *rest = choice["logprobs"]["token_logprobs"]
        assert (first, len(rest), usage["completion_tokens"]) == (None, len(ids) - 1 + most, most)
        assert rest[: len(ids) - 1] == pytest.approx(expected.tolist(), abs=1e-4)
        assert (
            choice["text"].startswith("Once upon a time, é") and choice["finish_reason"] == "length"
        )
        assert choice["logprobs"]["text_offset"][1:6] == [0, 1, 2, 3, 4]


def test_health_and_tokenize(server, tokenizer):
    assert server.request("/health")[0] == 200
    found = server.request("/tokenize", {"prompt": "héllo"})[1]
    assert (found["tokens"], found["count"]) == (tokenizer("héllo").input_ids, 7)
    assert server.request("/detokenize", {"tokens": found["tokens"]})[1] == {"prompt": "<s>héllo"}
    assert server.request("/tokenize", {"messages": HELLO})[1]["count"] == 23
    assert (
        server.request("/tokenize", {})[0]
        == server.request("/detokenize", {"tokens": [-1]})[0]
        == 400
    )


def test_guessed_tokens_change_no_text(server, client, model, tokenizer):
    def counts():
        return [server.metric(f"{kind}_tokens_total") for kind in ("guessed", "accepted")]

    before, allowed = counts(), tokenizer.encode("abc", add_special_tokens=False)
    bias = {"logit_bias": dict.fromkeys(map(str, allowed), 100)}  # so that the text repeats itself
    answer = client.completions.create(model="m", prompt="x", max_tokens=300, temperature=0, **bias)
    others = sorted({*range(258)} - {*allowed})
    tokens = model.generate(
        **tokenizer("x", return_tensors="pt"), max_new_tokens=300, suppress_tokens=others
    )
    assert answer.choices[0].text == tokenizer.decode(tokens[0, 2:])
    guessed, accepted = (now - then for now, then in zip(counts(), before, strict=True))
    assert guessed > accepted > 0


def test_answers_fit_openais_schemas(server):
    body = {"messages": HELLO, "max_tokens": 3, "logprobs": True, "top_logprobs": 2}
    conforming("CreateChatCompletionResponse", server.request(CHAT, body)[1])
    for chunk in events(
        server, CHAT, body | {"stream": True, "stream_options": {"include_usage": True}}
    ):
        conforming("CreateChatCompletionStreamResponse", chunk)
    conforming(
        "CreateCompletionResponse",
        server.request("/v1/completions", {"prompt": "a", "logprobs": 1})[1],
    )
    conforming("ErrorResponse", server.request(CHAT, {})[1])
