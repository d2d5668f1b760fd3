"""python -m tests.soak: every route at once, with bad requests and hang-ups among them.

Five servers run tiny models. Each answer is compared with the libraries' own, in eager.
"""

import argparse
import contextlib
import json
import random
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import psutil
import pytest
import torch
import transformers as hf
from sentence_transformers import SentenceTransformer

from tests import tiny_models
from tests.serving_helpers import serve
from tests.test_serving_tasks import embedder, picture
from tests.test_transcriptions import as_file, in_eager, noise

_CLIENTS, _PARTS, _TEXTS = 12, 5, 24
_CHAT = "/v1/chat/completions"
_FORM = {"Content-Type": "multipart/form-data; boundary=a-boundary-that-no-audio-holds"}


def _close_to(expected):
    return pytest.approx(expected, abs=1e-4)


def _generating(folder, texts):
    model, tokenizer = hf.AutoModelForCausalLM.from_pretrained(folder), tiny_models.byte_tokenizer()
    for number, text in enumerate(texts):
        messages = [{"role": "user", "content": text * (1 + number % 9)}]
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        given = tokenizer(prompt, add_special_tokens=False, return_tensors="pt")
        tokens = model.generate(**given, max_new_tokens=1 + number)[0, given.input_ids.shape[1] :]
        expected = tokenizer.decode(tokens, skip_special_tokens=True)
        body = {"max_tokens": 1 + number, "temperature": 0}
        chat, ids = body | {"messages": messages}, body | {"prompt": given.input_ids[0].tolist()}
        yield _CHAT, chat, lambda x: x["choices"][0]["message"]["content"], expected
        yield _CHAT, chat | {"stream": True}, _streamed, expected
        yield "/v1/completions", ids, lambda x: x["choices"][0]["text"], expected
        yield "/tokenize", {"messages": messages}, lambda x: x["tokens"], ids["prompt"]
        scored = ids | {"echo": True, "logprobs": 0, "max_tokens": 0}
        last = model(**given).logits[0, -2].log_softmax(0)[ids["prompt"][-1]].item()
        yield "/v1/completions", scored, _last_logprob, _close_to(last)
        schema = {
            "properties": {"n": {"const": number}},
            "required": ["n"],
            "additionalProperties": False,
        }
        tool = {"type": "function", "function": {"name": "f", "parameters": schema}}
        calling = {"messages": messages, "tools": [tool], "tool_choice": tool}
        yield _CHAT, calling, _arguments, {"n": number}


def _last_logprob(answer):
    return answer["choices"][0]["logprobs"]["token_logprobs"][-1]


def _arguments(answer):
    return json.loads(answer["choices"][0]["message"]["tool_calls"][0]["function"]["arguments"])


def _transcribing(folder, texts):
    for number in range(len(texts) // 4):
        samples = noise(0.4 * (1 + number), seed=number)
        form = httpx.Request("POST", "/", files={"file": as_file(samples)}, headers=_FORM).read()
        yield "/v1/audio/transcriptions", form, lambda x: x["text"], in_eager(folder, samples)


def _streamed(chunks):
    return "".join(chunk["choices"][0]["delta"].get("content", "") for chunk in chunks)


def _embedding(folder, texts):
    model = SentenceTransformer(str(folder))
    for text in texts:
        expected, ids = model.encode(text).tolist(), model.tokenizer(f"find {text}").input_ids
        body = {"input": ["other", text]}
        yield "/v1/embeddings", body, lambda x: x["data"][1]["embedding"], _close_to(expected)
        tensor = {"name": "input_ids", "datatype": "INT64", "shape": [1, len(ids)], "data": ids}
        body = {"inputs": [tensor], "outputs": [{"name": "sentence_embedding"}]}
        yield "/v2/models/m/infer", body, lambda x: x["outputs"][0]["data"], _close_to(expected)


def _reranking(folder, texts):
    pipeline = hf.pipeline("text-classification", str(folder), device="cpu")
    for text in texts:
        score = _close_to(pipeline({"text": "who", "text_pair": text})["score"])
        body = {"query": "who", "documents": [text], "texts": [text], "input": [["who", text]]}
        yield "/v1/rerank", body, lambda x: x["results"][0]["relevance_score"], score
        yield "/rerank", body, lambda x: x[0]["score"], score
        yield "/v1/classify", body, lambda x: x["data"][0]["score"], score


def _looking(folder, texts):
    pipeline = hf.pipeline("image-classification", str(folder), device="cpu")
    for quality in range(1, 1 + len(texts)):
        image = picture("RGB", "JPEG", quality=quality)
        score = _close_to(pipeline(image)[0]["score"])
        yield "/v1/classify", {"images": image}, lambda x: x["data"][0]["score"], score


def _exchange(cases, seed):
    choose = random.Random(seed)
    server, path, body, read, expected = choose.choice(cases)
    kind = choose.choices(["right", "refused", "hung up"], [8, 1, 1])[0]
    is_form = isinstance(body, bytes)
    text = body if is_form else json.dumps(body)
    if kind == "refused":
        text = choose.choice([text[: 40 if is_form else -2], "[]", "{}"])
    with server.connect() as connection:
        connection.request("POST", path, text, _FORM if is_form else {})
        if kind == "hung up":
            return kind
        response = connection.getresponse()
        content = response.read().decode()
    assert response.status == (200 if kind == "right" else 400), (path, content)
    if kind == "right":
        events = [x.removeprefix("data: ") for x in content.split("\n\n")[:-2]]
        answer = [*map(json.loads, events)] if events else json.loads(content)
        assert read(answer) == expected, (path, body)
    return kind


def soak(home, requests):
    """Returns how the requests ended, and each server's resident MB after each part of them."""
    choose = random.Random(0)
    texts = ["".join(choose.choices("abcde f", k=choose.randint(1, 20))) for _ in range(_TEXTS)]
    embedder(home / "embed")
    models = {
        tiny_models.chat(home / "chat"): _generating,
        home / "embed": _embedding,
        tiny_models.text_classifier(home / "rerank", ["relevant"]): _reranking,
        tiny_models.image_classifier(home / "images"): _looking,
        tiny_models.whisper(home / "whisper"): _transcribing,
    }
    with contextlib.ExitStack() as stack, ThreadPoolExecutor(_CLIENTS) as pool, torch.no_grad():
        servers = [stack.enter_context(serve(x, x, "--max-batch=2", "--slots=4")) for x in models]
        cases = [
            (server, *case)
            for server, (folder, cases_of) in zip(servers, models.items(), strict=True)
            for case in cases_of(folder, texts)
        ]
        compiles = [server.ready().metric("compiles_total") for server in servers]
        outcomes, memory = Counter(), []
        for part in range(_PARTS):
            seeds = range(part, requests, _PARTS)
            outcomes.update(pool.map(lambda seed: _exchange(cases, seed), seeds))
            memory.append([psutil.Process(x.process.pid).memory_info().rss >> 20 for x in servers])
        for server, before in zip(servers, compiles, strict=True):
            server.wait_for(lambda x=server: x.metric("requests_in_progress") == 0, 30)
            server.wait_for(lambda x=server: x.metric("slots_in_use") == 0, 30)
            assert (server.metric("compiles_total"), server.metric("fallbacks_total")) == (
                before,
                0,
            )
            assert "Traceback" not in server.log()
    for early, late in zip(memory[1], memory[-1], strict=True):
        assert late < early + 32, memory
    return outcomes, memory


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m tests.soak", description=__doc__)
    parser.add_argument("--requests", type=int, default=10_000)
    with tempfile.TemporaryDirectory() as scratch:
        print(*soak(Path(scratch), parser.parse_args().requests), sep="\n")
