"""Embeddings, reranking and classification, from model folders and from their bundles."""

import base64
import io
import json

import pytest
import torch
import transformers as hf
from PIL import Image
from safetensors.torch import load_file, save_file
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.cross_encoder.modules import LogitScore
from sentence_transformers.sentence_transformer import modules

from dynamo_xla.cli import main
from dynamo_xla.model import ModelError
from dynamo_xla.models.loader import load_for_serving
from tests import tiny_models
from tests.helpers import ROOT, assert_close, on_xla
from tests.serving_helpers import conforming, in_process

TEXTS = ["a cat", "", "the dog barks at night", "far too long " * 99]
FEW = "--max-batch=2", "--lengths=32"
FORMS = pytest.mark.parametrize("form", ["folder", pytest.param("bundle", marks=pytest.mark.slow)])


def in_form(form, folder):
    if form == "bundle":
        assert main(["export", str(folder), str(folder / "bundle")]) == 0
    return folder / "bundle" if form == "bundle" else folder


def posted(client, path, **body):
    with on_xla(compiles=0):
        response = client.post(path, json=body)
        assert response.status_code == 200, response.text
    return response.json()


def refusal(client, path, status=400, **body):
    response = client.post(path, json=body)
    assert response.status_code == status
    return response.text


def embedder(folder, limit=32, template=None):
    first = modules.Transformer(str(tiny_models.encoder(folder / "plain", limit=limit)))
    if template:
        first.tokenizer.chat_template = template
        way = {"method": "forward", "method_output_name": "last_hidden_state"}
        first.modality_config["message"] = way | {"format": "flat"}
    stages = modules.Pooling(32, include_prompt=False), modules.Dense(32, 16), modules.Normalize()
    prompts = {
        "prompts": {"query": "find ", "document": "read ", "long": "look for "},
        "default_prompt_name": "query",
    }
    SentenceTransformer(modules=[first, *stages], truncate_dim=12, **prompts).save(str(folder))
    return SentenceTransformer(str(folder))


def vectors(client, given):
    data = posted(client, "/v1/embeddings", input=given)["data"]
    return torch.tensor([each["embedding"] for each in data])


@FORMS
def test_embeddings_are_sentence_transformers(form, tmp_path, caplog):
    reference = embedder(tmp_path)
    with in_process(in_form(form, tmp_path), *FEW) as client:
        assert_close(vectors(client, TEXTS), reference.encode(TEXTS, convert_to_tensor=True))
        answer = posted(client, "/v1/embeddings", input="a cat", prompt_name="document")
        (chosen,) = conforming("CreateEmbeddingResponse", answer)["data"]
        assert_close(
            torch.tensor(chosen["embedding"]),
            reference.encode_document("a cat", convert_to_tensor=True),
        )
        assert "query, document" in refusal(client, "/v1/embeddings", input="a", prompt_name="long")
        own = reference.tokenizer("find a cat").input_ids
        assert_close(vectors(client, own), vectors(client, "a cat"))
        assert "check_embedding_ctx_length" in refusal(client, "/v1/embeddings", input=[9, 7, 30])
        assert "cross-encoder" in refusal(client, "/rerank", 404, query="a", texts=["b"])
    assert " off" not in caplog.text


@pytest.mark.slow
def test_a_chat_template_and_texts_past_512_tokens(tmp_path):
    template = "{% for m in messages %}[CLS] {{ m.role }} {{ m.content }}{% endfor %} [SEP]"
    reference = embedder(tmp_path, 600, template)
    with in_process(tmp_path, "--max-batch=1") as client:
        assert_close(vectors(client, TEXTS), reference.encode(TEXTS, convert_to_tensor=True))
        assert posted(client, "/v1/embeddings", input=TEXTS[-1])["usage"]["total_tokens"] == 600


def test_reranking_in_both_forms(tmp_path):
    folder = tiny_models.text_classifier(tmp_path, ["relevant"])
    expected = CrossEncoder(str(folder)).rank("who barks", TEXTS)
    order, scores = ([each[key] for each in expected] for key in ("corpus_id", "score"))
    with in_process(folder, *FEW) as client:
        asked = {"query": "who barks", "top_n": 3, "return_documents": True}
        results = posted(client, "/v1/rerank", documents=[{"text": t} for t in TEXTS], **asked)
        assert [x["index"] for x in results["results"]] == order[:3]
        assert results["results"][0]["document"] == {"text": TEXTS[order[0]]}
        results = posted(client, "/rerank", query="who barks", texts=TEXTS)
        assert [x["score"] for x in results] == pytest.approx(scores, abs=1e-5)
        assert "from 1 to 32" in refusal(client, "/rerank", query="", texts=TEXTS, truncate=False)
        assert "documents" in refusal(client, "/v1/rerank", query="a", documents=[])


@pytest.mark.slow
@FORMS
@pytest.mark.parametrize("is_causal", [False, True])
def test_a_saved_cross_encoder_keeps_its_prompt_and_its_scoring_stage(form, is_causal, tmp_path):
    plain, saved = tmp_path / "plain", tmp_path / "saved"
    settings = {"prompts": {"search": "find "}, "default_prompt_name": "search"}
    if is_causal:
        options = {"transformer_task": "text-generation", "max_seq_length": 32}
        first = modules.Transformer(str(tiny_models.chat(plain)), **options)
        first.tokenizer.pad_token = "</s>"
        first.tokenizer.chat_template = "{% for m in messages %}{{ m.content }}|{% endfor %}"
        CrossEncoder(modules=[first, LogitScore(5, 6)], **settings).save(str(saved))
    else:
        CrossEncoder(str(tiny_models.text_classifier(plain, ["a"])), **settings).save(str(saved))
    pairs = [("who", text) for text in TEXTS]
    expected = CrossEncoder(str(saved)).predict(pairs, activation_fn=torch.nn.Identity())
    with in_process(in_form(form, saved), *FEW) as client:
        results = posted(client, "/rerank", query="who", texts=TEXTS, raw_scores=True)
        scores = [each["score"] for each in sorted(results, key=lambda each: each["index"])]
        assert scores == pytest.approx(expected.tolist(), abs=1e-4)
        assert "not a text embedding" in refusal(client, "/v1/embeddings", 404, input="a")


def test_positions_that_start_past_the_padding_index_lower_the_limit(tmp_path):
    sizes = {"vocab_size": 57, "intermediate_size": 8, "max_position_embeddings": 18}
    hf.RobertaModel(hf.RobertaConfig(**tiny_models.SIZES, **sizes)).save_pretrained(tmp_path)
    tiny_models.letter_tokenizer().save_pretrained(tmp_path)
    assert loaded(tmp_path).max_length == 16


def assert_labels(answer, expected):
    for ours, theirs in zip(answer["data"], expected, strict=True):
        assert ours["label"] == theirs[0]["label"]
        assert ours["labels"] == [
            x | {"score": pytest.approx(x["score"], abs=1e-4)} for x in theirs
        ]


@pytest.mark.slow
def test_a_text_gets_the_pipelines_labels(tmp_path):
    folder = tiny_models.text_classifier(tmp_path, ["bad", "fine", "good"])
    pipeline = hf.pipeline("text-classification", str(folder), top_k=None, device="cpu")
    with in_process(folder, *FEW) as client:
        expected = pipeline(TEXTS, truncation=True, max_length=32)
        assert_labels(posted(client, "/v1/classify", input=TEXTS), expected)


def picture(mode, kind, **options):
    content = io.BytesIO()
    Image.linear_gradient("L").resize((40, 24)).convert(mode).save(content, kind, **options)
    return base64.b64encode(content.getvalue()).decode()


@FORMS
@pytest.mark.slow
def test_an_image_gets_the_pipelines_labels(form, tmp_path):
    folder = tiny_models.image_classifier(tmp_path)
    turned = Image.Exif()
    turned[0x0112] = 6
    images = [picture("RGB", "JPEG", exif=turned), picture("RGBA", "PNG"), picture("P", "GIF")]
    expected = hf.pipeline("image-classification", str(folder), device="cpu")(images)
    with in_process(in_form(form, folder), "--max-batch=2") as client:
        given = [*images[:2], f"data:image/gif;base64,{images[2]}"]
        assert_labels(posted(client, "/v1/classify", images=given), expected)
        body = {"content": base64.b64decode(images[1]), "headers": {"Content-Type": "image/png"}}
        assert_labels(client.post("/v1/classify", **body).json(), expected[1:2])
        for cause, bad in {
            "fetches no URL": "http://localhost/cat.png",
            "not one of: JPEG": "aGVsbG8=",
            "cannot be read": images[1][:80],
        }.items():
            assert cause in refusal(client, "/v1/classify", images=bad)
        Image.new("1", (8000, 8000)).save(blank := io.BytesIO(), "PNG")
        huge = [base64.b64encode(blank.getvalue()).decode()] * 13
        assert "832,000,000 pixels" in refusal(client, "/v1/classify", images=huge)


@pytest.mark.slow
def test_a_chat_models_bundle_generates(tmp_path):
    folder = tiny_models.chat(tmp_path)
    model, tokenizer = hf.AutoModelForCausalLM.from_pretrained(folder), tiny_models.byte_tokenizer()
    tokens = model.generate(**tokenizer("Once", return_tensors="pt"), max_new_tokens=16)
    with in_process(in_form("bundle", folder), "--slots=1") as client:
        answer = posted(client, "/v1/completions", prompt="Once", temperature=0)
    assert answer["choices"][0]["text"] == tokenizer.decode(tokens[0, 5:], skip_special_tokens=True)


def test_the_checked_in_bundle_with_a_task_is_served():
    with in_process(ROOT / "tests/data/bundle-v1-classifier", *FEW) as client:
        (answer,) = posted(client, "/v1/classify", input="a cat")["data"]
    assert (answer["label"], answer["score"]) == ("fine", pytest.approx(0.89757, abs=1e-4))


def loaded(folder, trust=False):
    options = {"dtype": None, "quantize": None, "device": None}
    return load_for_serving(str(folder), trust_remote_code=trust, **options)


@pytest.mark.parametrize(
    "name",
    ["config.json", "tokenizer.json", "sentence_bert_config.json", "1_Pooling/config.json"],
)
def test_a_typo_names_its_file(name, tmp_path):
    embedder(tmp_path)
    (tmp_path / name).write_text((tmp_path / name).read_text().rstrip()[:-1] + ",}")
    with pytest.raises(ModelError, match=f"{name} is not valid JSON.* line"):
        loaded(tmp_path)


OWN_CODE = """import transformers
class Head(transformers.BertForSequenceClassification):
    pass
"""


def test_a_models_own_class_is_loaded_and_missing_weights_are_an_error(tmp_path):
    folder = tiny_models.text_classifier(tmp_path, ["a", "b"])
    config = json.loads((folder / "config.json").read_text())
    own = {"architectures": ["Head"], "auto_map": {"AutoModelForSequenceClassification": "o.Head"}}
    (folder / "o.py").write_text(OWN_CODE)
    (folder / "config.json").write_text(json.dumps(config | own))
    with pytest.raises(ModelError, match="--trust-remote-code"):
        loaded(folder)
    weights, model = load_file(folder / "model.safetensors"), loaded(folder, trust=True)
    assert type(model.function).__name__ == "Head" and model.task.kind == "classify"
    assert torch.equal(model.function.classifier.weight, weights.pop("classifier.weight"))
    save_file({name: x.clone() for name, x in weights.items()}, folder / "other")
    (folder / "other").replace(folder / "model.safetensors")
    with pytest.raises(ModelError, match=r"no weights for classifier\.weight"):
        loaded(folder, trust=True)
