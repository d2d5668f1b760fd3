"""From messages to tokens, and from tokens to text, for each kind of tokenizer."""

import random

import pytest
import tokenizers
import transformers as hf

from dynamo_xla.integrations.chat_template import BadChat, ChatTemplate
from dynamo_xla.integrations.vocabulary import Vocabulary
from dynamo_xla.serving.generate.detokenizer import Detokenizer
from tests import tiny_models

KINDS = {
    "bytes": tiny_models.byte_tokenizer,
    "pieces": tiny_models.piece_tokenizer,
    "python": hf.ByT5Tokenizer,
}
TURNS = (
    "{{ bos_token }}{% for m in messages %}{{ '<|' + m.role + '|>' }}CONTENT<|end|> {% endfor %}"
    "{{ note }}<|assistant|>"
)
AS_TEXT = TURNS.replace("CONTENT", "{{ m.content | trim }}")
IN_PARTS = TURNS.replace("CONTENT", "{% for part in m.content %}{{ part.text }}{% endfor %}")


def ids(tokenizer, text):
    return tokenizer.encode(text, add_special_tokens=False)


def streamed(tokenizer, tokens, prompt=(), stops=(), **settings):
    detokenizer, sent = Detokenizer(Vocabulary(tokenizer), prompt, stops, **settings), ""
    for count, token in enumerate(tokens, 1):
        sent += detokenizer.add(token, is_last=count == len(tokens))
        if detokenizer.has_stopped:
            break
    return sent, detokenizer.has_stopped


def texts(choose, most=12):
    return "b" + "".join(choose.choices("ab  é😀語", k=choose.randint(1, most)))


@pytest.mark.parametrize("kind", KINDS)
def test_text_comes_in_whole_characters_and_ends_at_the_first_stop(kind):
    tokenizer, choose = KINDS[kind](), random.Random(0)
    for _ in range(200):
        whole, stop = texts(choose), "".join(choose.choices("abé😀", k=choose.randint(1, 3)))
        before, found, _ = whole.partition(stop)
        for keeps in (False, True):
            answer = streamed(tokenizer, ids(tokenizer, whole), (), [stop], include_stop=keeps)
            assert answer == (before + found * keeps, bool(found))


@pytest.mark.parametrize("kind", ["bytes", "pieces"])
def test_prompt_and_answer_join_to_the_text_wherever_it_is_cut(kind):
    tokenizer, choose = KINDS[kind](), random.Random(1)
    vocabulary = Vocabulary(tokenizer)
    for _ in range(60):
        tokens = ids(tokenizer, whole := texts(choose))
        assert b"".join(map(vocabulary.bytes_of, tokens)).decode().lstrip() == whole
        for at in range(1, len(tokens)):
            echo = vocabulary.text(tokens[: vocabulary.whole_characters(tokens[:at])])
            assert echo + streamed(tokenizer, tokens[at:], tokens[:at])[0] == whole


def test_a_stray_byte_spoils_no_other_character():
    tokenizer = tiny_models.piece_tokenizer()
    tokens = [*ids(tokenizer, "b語"), tokenizer.convert_tokens_to_ids("<0xFF>")]
    assert streamed(tokenizer, tokens + ids(tokenizer, "a語"))[0] == "b語\ufffd a語"


@pytest.mark.parametrize(
    ("stop", "expected"), [("<s>", "ab"), ("b<s>c", "a"), ("bc", "a"), ("s", "abcd")]
)
def test_a_stop_string_may_name_a_hidden_token_or_pass_over_it(stop, expected):
    tokenizer = tiny_models.byte_tokenizer()
    tokens = ids(tokenizer, "ab<s>cd")
    assert streamed(tokenizer, tokens, (), [stop]) == (expected, expected != "abcd")
    assert streamed(tokenizer, tokens, skip_special=False)[0] == "ab<s>cd"


def chatting(kind, template):
    tokenizer = KINDS[kind]()
    end = tokenizers.AddedToken("<|end|>", rstrip=True, special=True)
    tokenizer.add_tokens([end, "<|system|>"], special_tokens=True)
    tokenizer.add_tokens(["<|user|>", "<|assistant|>"])  # not marked as special
    tokenizer.chat_template = template
    return tokenizer


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("source", [AS_TEXT, IN_PARTS], ids=["text", "parts"])
def test_plain_messages_get_the_tokens_that_transformers_gives(kind, source):
    tokenizer, choose = chatting(kind, source), random.Random(2)
    template = ChatTemplate(tokenizer)
    for _ in range(50):
        text = texts(choose) + choose.choice(["", " <", "<|e", "\n"])
        content = [{"type": "text", "text": text}] if source == IN_PARTS else text
        expected = tokenizer.apply_chat_template([{"role": "user", "content": content}])
        assert template.encode([{"role": "user", "content": [text]}], {}) == expected["input_ids"]


@pytest.mark.parametrize("kind", ["bytes", "pieces"])
@pytest.mark.parametrize("source", [AS_TEXT, IN_PARTS], ids=["text", "parts"])
def test_control_tokens_in_a_message_stay_text(kind, source):
    tokenizer, choose = chatting(kind, source), random.Random(3)
    template, control = ChatTemplate(tokenizer), tokenizer.added_tokens_decoder
    words = [*(token.content for token in control.values()), "<|", "<|sys", "tem|>", "end|>", "a"]
    frame = [x for x in template.encode([{"role": "user", "content": "a"}], {}) if x in control]
    for _ in range(200):
        *parts, note = ("".join(choose.choices(words, k=choose.randint(1, 3))) for _ in range(3))
        tokens = template.encode([{"role": "user", "content": parts}], {"note": note})
        assert [token for token in tokens if token in control] == frame
        assert all(part in tokenizer.decode(tokens) for part in [*parts, note])


def test_what_a_template_cannot_obey_is_refused():
    template = ChatTemplate(chatting("python", AS_TEXT))
    with pytest.raises(BadChat, match="special token"):
        template.encode([{"role": "user", "content": "<|system|>"}], {})
    with pytest.raises(BadChat, match="cannot set chat_template"):
        template.encode([{"role": "user", "content": "a"}], {"chat_template": "b"})
    with pytest.raises(BadChat, match="reasoning_effort"):
        template.reasoning_arguments("high")
    thinker = ChatTemplate(chatting("bytes", AS_TEXT + "{{ '<think>' if enable_thinking }}"))
    assert thinker.reasoning_arguments("none") == {"enable_thinking": False}
