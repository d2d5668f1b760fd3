"""Pretrained models, on real text and images, with no op falling back."""

import math
import re

import pytest
import torch
import transformers as hf
from sklearn.datasets import load_sample_image

import dynamo_xla
from dynamo_xla.compat import versions
from dynamo_xla.integrations.huggingface import without_cache
from tests.helpers import assert_close, on_xla, pretrained, xla
from tests.serving_helpers import serve

pytestmark = [pytest.mark.download, pytest.mark.slow]
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
TEXTS = ["The compiler turns the whole model into one program.", "Short."]


def text(folder):
    tokenizer = hf.AutoTokenizer.from_pretrained(folder)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return dict(tokenizer(TEXTS, padding=True, return_tensors="pt"))


def translation(folder):
    return text(folder) | {"decoder_input_ids": torch.tensor([[0, 644], [0, 3]])}


def image(folder):
    pixels = torch.tensor(load_sample_image("flower.jpg")).permute(2, 0, 1)[None] / 127.5 - 1
    return {"pixel_values": torch.nn.functional.interpolate(pixels, (224, 224), mode="area")}


def sound(folder):
    tone = torch.sin(torch.arange(16000) * (2 * math.pi * 440 / 16000)).numpy()
    features = hf.AutoFeatureExtractor.from_pretrained(folder)(
        tone, sampling_rate=16000, return_tensors="pt"
    )
    return dict(features) | {"decoder_input_ids": torch.tensor([[50258, 50259, 50359]])}


MODELS = {
    MINILM: (hf.AutoModel, text),
    "distilbert/distilgpt2": (hf.AutoModelForCausalLM, text),
    "HuggingFaceTB/SmolLM2-135M-Instruct": (hf.AutoModelForCausalLM, text),
    "google-t5/t5-small": (hf.AutoModelForSeq2SeqLM, translation),
    "microsoft/resnet-50": (hf.AutoModelForImageClassification, image),
    "google/vit-base-patch16-224": (hf.AutoModelForImageClassification, image),
    "openai/whisper-tiny": (hf.AutoModelForSpeechSeq2Seq, sound),
}


def load(name):
    folder, (kind, make_inputs) = pretrained(name), MODELS[name]
    return kind.from_pretrained(folder, dtype=torch.float32).eval(), make_inputs(folder)


@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_it_matches_eager_in_one_execution_with_no_copy_of_the_weights(name):
    model, inputs = load(name)
    expected = model(**inputs)[0]
    # There Dynamo breaks the graph at the `deepcopy` of a config, in making a decoder's cache.
    has_breaks = model.config.is_encoder_decoder and versions.TORCH < (2, 12)
    with on_xla(executions=4 if has_breaks else 1):
        actual = xla(model)(**inputs)[0]
    assert_close(actual, expected, rtol=0, atol=1e-4 * float(expected.abs().max()))
    assert dynamo_xla.metrics.snapshot().bytes_copied <= sum(x.nbytes for x in inputs.values())


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_a_trace_on_the_cpu_exports_for_cuda_and_tpu_without_the_cpus_tuning(name, tmp_path):
    import jax

    model, inputs = load(name)
    without_cache(model)
    dynamo_xla.export(model, inputs, tmp_path / "bundle", platforms=["cuda", "tpu"])
    (program,) = (tmp_path / "bundle").glob("*.stablehlo")
    exported = jax.export.deserialize(bytearray(program.read_bytes()))
    text = exported.mlir_module()
    assert exported.platforms == ("cuda", "tpu") and "stablehlo.dot_general" in text
    # Barriers on scalars keep results exact on every platform. Those on arrays tune for the CPU.
    assert not re.search(r"optimization_barrier .*tensor<\d", text)


def sentences(count):
    words = TEXTS[0].split() * 12
    return [" ".join(words[i % 5 : i % 5 + 1 + i * 7 % 90]) for i in range(count)]


def test_sentence_transformers_needs_few_compiles_for_mixed_lengths():
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(pretrained(MINILM), device="cpu")
    expected = model.encode(sentences(200), convert_to_tensor=True)
    model[0].compile(backend="xla")
    with on_xla(executions=7):
        assert_close(model.encode(sentences(200), convert_to_tensor=True), expected)
    assert dynamo_xla.metrics.snapshot().compiles <= 8


@pytest.mark.parametrize("line", ["compile", "bucketed"])
def test_pipeline(line):
    extract = hf.pipeline("feature-extraction", pretrained(MINILM), device="cpu")
    expected = extract(sentences(5), return_tensors=True)
    if line == "compile":
        extract.model.compile(backend="xla")
    else:
        dynamo_xla.bucketed(extract.model, sizes=[64], in_place=True)
    with on_xla(executions=5, compiles=5 if line == "compile" else 1):
        assert_close(extract(sentences(5), return_tensors=True), expected)


def test_the_openai_client_gets_sentence_transformers_vectors(tmp_path):
    import openai
    from sentence_transformers import SentenceTransformer

    folder, texts = pretrained(MINILM), [*sentences(4), "word " * 400, "Grüße 😀"]
    expected = SentenceTransformer(folder, device="cpu").encode(texts, convert_to_tensor=True)
    with serve(tmp_path, folder, "--max-batch=2", "--lengths=16,256") as server:
        client = openai.OpenAI(base_url=f"http://{server.ready().address}/v1", api_key="unused")
        for encoding in ({}, {"encoding_format": "float"}):  # the client's default is base64
            answer = client.embeddings.create(model="m", input=texts, **encoding)
            assert_close(torch.tensor([each.embedding for each in answer.data]), expected)
        assert (
            len(client.embeddings.create(model="m", input="a", dimensions=8).data[0].embedding) == 8
        )
        for bad in ([], [[10**6]], [1.5]):
            with pytest.raises(openai.BadRequestError):
                client.embeddings.create(model="m", input=bad)
        assert server.metric("compiles_total") == 4 and server.metric("fallbacks_total") == 0
