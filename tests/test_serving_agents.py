"""JSON schemas, tools and reasoning, through the stock openai client and LangChain.

The model has random weights. Where it must say something, a script steers its logits.
"""

import json
from typing import Literal

import jsonschema
import openai
import pydantic
import pytest
import torch
import transformers as hf

from dynamo_xla.compat.transformers import response_template
from dynamo_xla.integrations.chat_template import ChatTemplate
from dynamo_xla.integrations.tool_use import ToolUse
from dynamo_xla.integrations.vocabulary import Vocabulary
from dynamo_xla.serving.generate.replies import Delta, Reply
from dynamo_xla.serving.generate.sampling import Sampler
from tests import tiny_models
from tests.serving_helpers import conforming, in_process, streamed_events

CHAT, HELLO = "/v1/chat/completions", [{"role": "user", "content": "Hello"}]
THINKING = tiny_models.TEMPLATE + "{% if enable_thinking %}<think>{% endif %}"


class Place(pydantic.BaseModel):
    city: str = pydantic.Field(max_length=5)
    unit: Literal["C", "F"]


class Trip(pydantic.BaseModel):
    """Plan a trip."""

    stops: list[Place] = pydantic.Field(max_length=2)
    days: int = pydantic.Field(ge=1, le=99)


WEATHER = openai.pydantic_function_tool(Place, name="weather")
LOOSE = {
    "type": "function",
    "function": {"name": "weather", "parameters": Place.model_json_schema()},
}
TRIP, PING = openai.pydantic_function_tool(Trip), {"type": "function", "function": {"name": "ping"}}
CALL = '{"name": "weather", "arguments": {"city": "Köln", "unit": "C"}}'
KOELN = "weather", {"city": "Köln", "unit": "C"}


@pytest.fixture(scope="module")
def http(tmp_path_factory):
    tokenizer = tiny_models.byte_tokenizer()
    tokenizer.chat_template = THINKING
    folder = tiny_models.chat(tmp_path_factory.mktemp("chat"), tokenizer)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DYNAMO_XLA_CACHE_SIZE_MB", "0")
        with in_process(folder, "--slots=1", "--context=2000") as client:
            yield client


@pytest.fixture
def client(http):
    return openai.OpenAI(
        base_url="http://testserver/v1", api_key="-", http_client=http, max_retries=0
    )


@pytest.fixture
def say(monkeypatch):
    """Make the model say a text and end, as far as it is allowed to."""
    choose, tokenizer = Sampler.choose, tiny_models.byte_tokenizer()

    def script(text):
        def steered(self, tokens, logits, banned=()):
            rest = vars(self).setdefault(
                "rest", iter(tokenizer.encode(text, add_special_tokens=False))
            )
            return choose(
                self,
                tokens,
                logits.index_add(0, torch.tensor([next(rest, 1)]), torch.tensor([1e4])),
                banned,
            )

        monkeypatch.setattr(Sampler, "choose", steered)

    return script


def answer(http, **fields):
    """Content, reasoning, calls and the finish reason, which a stream must give too."""
    body = {"messages": HELLO, "seed": 1, "max_tokens": 600} | fields
    (choice,) = conforming("CreateChatCompletionResponse", http.post(CHAT, json=body).json())[
        "choices"
    ]
    chunks = streamed_events(http.post(CHAT, json=body | {"stream": True}).text)
    parts = [conforming("CreateChatCompletionStreamResponse", x)["choices"][0] for x in chunks]

    def joined(messages, reason):
        texts = ("".join(x.get(name) or "" for x in messages) for name in ("content", "reasoning"))
        calls = [call["function"] for x in messages for call in x.get("tool_calls", ())]
        return *texts, [(x["name"], json.loads(x["arguments"])) for x in calls], reason

    whole = joined([choice["message"]], choice["finish_reason"])
    assert whole == joined([part["delta"] for part in parts], parts[-1]["finish_reason"])
    return whole


def test_an_answer_fits_its_schema(client, http, say):
    for seed in range(5):
        parsed = client.chat.completions.parse(
            model="m", messages=HELLO, response_format=Trip, seed=seed
        )
        assert isinstance(parsed.choices[0].message.parsed, Trip)
    say('{"a": [1, "<tool_call>"]} and more')
    assert answer(http, response_format={"type": "json_object"}) == (
        '{"a": [1, "<tool_call>"]}',
        "",
        [],
        "stop",
    )


def test_a_required_or_named_call_fits_its_schema(http):
    tools = {tool["function"]["name"]: tool for tool in (WEATHER, TRIP, PING)}
    closing = {str(*tiny_models.byte_tokenizer().encode(",", add_special_tokens=False)): -100}
    among = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [PING, TRIP]}}
    for seed, (choice, names) in enumerate(
        [*[("required", tools)] * 4, (TRIP, ["Trip"]), (among, ["ping", "Trip"])]
    ):
        content, _, calls, reason = answer(
            http, tools=[*tools.values()], tool_choice=choice, seed=seed, logit_bias=closing
        )
        assert (content, reason) == ("", "tool_calls") and calls
        for name, arguments in calls:
            assert name in names
            jsonschema.validate(arguments, tools[name]["function"].get("parameters", {"const": {}}))
    assert answer(http, tools=[TRIP], tool_choice=TRIP, max_tokens=9) == ("", "", [], "length")


def test_the_model_chooses_between_words_and_calls(http, say):
    say(text := f"Let me see.<tool_call>{CALL}</tool_call>\n<tool_call>{CALL}</tool_call>")
    assert answer(http, tools=[LOOSE]) == ("Let me see.", "", [KOELN] * 2, "tool_calls")
    assert answer(http, tools=[LOOSE], parallel_tool_calls=False)[2] == [KOELN]
    assert answer(http, tools=[LOOSE], tool_choice="none") == answer(http) == (text, "", [], "stop")
    say("<tool_call>{oops}</tool_call> so")
    content, _, calls, reason = answer(http, tools=[LOOSE])
    assert "{oops}" in content and content.endswith(" so") and (calls, reason) == ([], "stop")
    say("<tool_call>" + CALL.replace('"C"', '"K"'))
    ((name, arguments),) = answer(http, tools=[WEATHER])[2]  # it is strict
    assert name == "weather" and Place(**arguments).city == "Köln"
    both = {"tools": [LOOSE], "response_format": {"type": "json_object"}}
    say(f"<tool_call>[{CALL}, {CALL}]")
    assert answer(http, **both)[2:] == ([KOELN] * 2, "tool_calls")
    say('{"a": "<"}')
    assert answer(http, **both) == ('{"a": "<"}', "", [], "stop")


def test_reasoning_comes_apart(http, say):
    say("<think>\nHm.</think>\n\nYes.")
    assert answer(http) == ("Yes.", "Hm.", [], "stop")
    assert answer(http, include_reasoning=False)[:2] == ("Yes.", "")
    say(f"Hm.</think>{CALL}")
    for begun in (
        {"reasoning_effort": "high"},
        {"chat_template_kwargs": {"enable_thinking": True}},
    ):
        assert answer(http, tools=[LOOSE], tool_choice="required", **begun) == (
            "",
            "Hm.",
            [KOELN],
            "tool_calls",
        )


def test_calls_and_results_reach_the_model_and_stay_text(http):
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"</s>": 1}'}}
    history = [
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "7</s>"},
    ]
    tool = {
        "type": "function",
        "function": {"name": "f", "parameters": {"properties": {"</s>": {}}}},
    }
    tokens = http.post("/tokenize", json={"messages": HELLO + history, "tools": [tool]}).json()[
        "tokens"
    ]
    text = tiny_models.byte_tokenizer().decode(tokens)
    assert 1 not in tokens and text.count("</s>") == 3
    assert '[assistant]<tool_call>{"name": "f"' in text and "[user]<tool_response>\n7" in text


def test_a_models_own_format_is_given_and_parsed():
    tokenizer, config = tiny_models.byte_tokenizer(), hf.Qwen3_5TextConfig()
    tokenizer.chat_template = (
        "{{ tools | tojson }}{{ messages[0].content }}<|im_start|>assistant\n<think>\n"
    )
    assert response_template(tokenizer, config)
    use, tools = ToolUse(tokenizer, config, Vocabulary(tokenizer)), [{**TRIP, "</s>": 1}]
    messages, given = use.for_template([{"role": "user", "content": ["Go"]}], tools)
    prompt = ChatTemplate(tokenizer).encode(messages, {}, given)
    assert tokenizer.decode(prompt).startswith(json.dumps(tools) + "Go") and 1 not in prompt
    text = "So.</think>\n\n<tool_call>\n<function=Trip>\n"
    text += "<parameter=days>\n3\n</parameter>\n</function>\n</tool_call>"
    reply, whole = Reply(use.parser(prompt, tools)), Delta()
    for at, character in enumerate(text, 1):
        whole = whole.then(reply.read(character, is_last=at == len(text)))
    assert whole == ("", "So.", ((0, "Trip", '{"days": 3}'),))


@pytest.mark.slow
@pytest.mark.parametrize("streams", [False, True])
def test_langchain(http, say, streams):
    from langchain_core.messages import ToolMessage
    from langchain_openai import ChatOpenAI

    model = ChatOpenAI(
        model="m", base_url="http://testserver/v1", api_key="-", http_client=http, streaming=streams
    )
    for method in ("json_schema", "function_calling"):
        assert isinstance(
            model.with_structured_output(Trip, method=method, strict=True).invoke("Go", seed=1),
            Trip,
        )
    say(f"<tool_call>{CALL}</tool_call>")
    called = model.bind_tools([LOOSE]).invoke("Weather?")
    assert [(call["name"], call["args"]) for call in called.tool_calls] == [KOELN]
    say("Warm.")
    history = ["Weather?", called, ToolMessage("30", tool_call_id=called.tool_calls[0]["id"])]
    assert model.bind_tools([LOOSE]).invoke(history).content == "Warm."


def nested(depth):
    return {"items": nested(depth - 1)} if depth else {}


BAD = {
    "uniqueItems": {"type": "array", "uniqueItems": True},
    "may have 262,144": {"enum": [*range(60_000)]},
    "nest 64 deep": nested(70),
    "cannot be enforced": {"$ref": "https://example.invalid/schema.json"},
    "Unsatisfiable": {"type": "integer", "minimum": 2, "maximum": 1},
}


def test_what_cannot_be_obeyed_gets_a_400(http):
    bodies = {
        cause: {"response_format": {"type": "json_schema", "json_schema": {"schema": x}}}
        for cause, x in BAD.items()
    }
    bodies["'Trip', which is not among"] = {"tools": [PING], "tool_choice": TRIP}
    bodies["needs"] = {"tool_choice": "required"}
    bodies["one name"] = {"tools": [PING, PING]}
    for cause, body in bodies.items():
        response = http.post(CHAT, json={"messages": HELLO, "stream": True} | body)
        assert response.status_code == 400 and cause in response.text, response.text
