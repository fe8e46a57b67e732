"""`treadle.transformers`: each family beside the original, and transformers' own ways to use a model."""

import copy
import importlib

import deployed
import pytest
import torch
import transformers
import treadle as td
import treadle.transformers

from support import assert_close, norm_error, saved_size

SMALL = {"vocab_size": 300, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
LLAMA = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4}
GROUPED = LLAMA | {"num_key_value_heads": 2, "initializer_range": 0.2}
BART = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 2, "decoder_start_token_id": 1, "init_std": 0.3}
BART |= {
    f"{side}_{name}": n for side in ("encoder", "decoder") for name, n in [("attention_heads", 2), ("ffn_dim", 48)]
}
WINDOWS = {"head_dim": 16, "sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
DECODERS = {
    "llama": GROUPED,
    "qwen2": GROUPED,
    "qwen3": GROUPED | {"head_dim": 32},
    "gemma2": GROUPED | WINDOWS | {"tie_word_embeddings": False},
    "gemma3_text": GROUPED | WINDOWS | {"tie_word_embeddings": False},
    "phi": GROUPED,
    "phi3": GROUPED,
    "gpt2": {"n_embd": 32, "n_layer": 2, "n_head": 2, "initializer_range": 0.2},
    "opt": LLAMA | {"ffn_dim": 96, "word_embed_proj_dim": 64, "init_std": 0.2},
    "mixtral": GROUPED | {"num_local_experts": 4},
    "mamba": {"hidden_size": 32, "num_hidden_layers": 2, "state_size": 8, "tie_word_embeddings": False},
    "lfm2": GROUPED | {"layer_types": ["conv", "full_attention"]},
}
VIT = {"hidden_size": 48, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 48, "image_size": 32}


@pytest.fixture(autouse=True)
def _seeded_inference():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def decoder(kind, **changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SMALL | DECODERS[kind] | changes)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def prompts(*lengths, side="left"):
    mask = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).long()
    mask = mask.flip(1) if side == "left" else mask
    return {"input_ids": torch.randint(3, 300, mask.shape) * mask, "attention_mask": mask}


def check_generation(fast, model, inputs, tolerance=1e-4, **options):
    options = {
        "max_new_tokens": 8,
        "do_sample": False,
        "return_dict_in_generate": True,
        "output_logits": True,
    } | options
    results = []
    for each in (fast, model):
        torch.manual_seed(1)
        results.append(each.generate(**inputs, **options))
    assert results[0].sequences.tolist() == results[1].sequences.tolist()
    assert_close(*(torch.stack(result.logits).numpy() for result in results), tolerance)


def slow_but(*quick, among):
    return [kind if kind in quick else pytest.param(kind, marks=pytest.mark.slow) for kind in among]


@pytest.mark.parametrize("kind", slow_but("gemma3_text", "mamba", among=DECODERS))
def test_a_decoder(kind):
    model = decoder(kind)
    fast = treadle.transformers.compile(model)
    check_generation(fast, model, prompts(1))
    check_generation(fast, model, prompts(9, 4, 6))
    check_generation(fast, model, prompts(5, 3), num_beams=3)
    ids = prompts(7, 7)["input_ids"]
    assert_close(fast(ids).logits.numpy(), model(ids).logits.numpy(), 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("kind", DECODERS)
def test_a_decoder_in_int16(kind):
    model = decoder(kind)
    check_generation(treadle.transformers.compile(model, precision="int16"), model, prompts(9, 4), 1e-2)


def translator(kind):
    if kind == "trocr":
        sizes = {
            "d_model": 32,
            "decoder_layers": 2,
            "decoder_attention_heads": 2,
            "decoder_ffn_dim": 48,
            "init_std": 0.3,
        }
        parts = transformers.ViTConfig(**VIT), transformers.TrOCRConfig(**SMALL, **sizes)
        config = transformers.VisionEncoderDecoderConfig.from_encoder_decoder_configs(*parts)
        model = transformers.VisionEncoderDecoderModel(config).eval()
        model.generation_config.decoder_start_token_id = 1
        return model, lambda *lengths: {"pixel_values": torch.randn(len(lengths), 3, 32, 32)}
    if kind == "whisper":
        config = transformers.WhisperConfig(**SMALL, **BART, max_source_positions=20, begin_suppress_tokens=None)
        model = transformers.WhisperForConditionalGeneration(config).eval()
        return model, lambda *lengths: {"input_features": torch.randn(len(lengths), 80, 40)}
    sizes = {"d_model": 32, "d_kv": 16, "d_ff": 48, "num_layers": 2, "num_heads": 2, "decoder_start_token_id": 0}
    config = transformers.AutoConfig.for_model(kind, **SMALL, **(sizes if kind == "t5" else BART))
    return transformers.AutoModelForSeq2SeqLM.from_config(config).eval(), lambda *n: prompts(*n, side="right")


@pytest.mark.parametrize("precision", ["float32", pytest.param("int16", marks=pytest.mark.slow)])
@pytest.mark.parametrize("kind", slow_but("t5", among=["t5", "bart", "whisper", "trocr"]))
def test_an_encoder_and_a_decoder(kind, precision):
    model, inputs = translator(kind)
    fast, tolerance = treadle.transformers.compile(model, precision=precision), 1e-4 if precision == "float32" else 1e-2
    check_generation(fast, model, inputs(5), tolerance)
    check_generation(fast, model, inputs(9, 4, 1), tolerance)
    check_generation(fast, model, inputs(5, 3), tolerance, num_beams=2)
    given = inputs(4, 6) | {"decoder_input_ids": prompts(3, 3)["input_ids"]}
    assert_close(fast(**given).logits.numpy(), model(**given).logits.numpy(), tolerance)


@pytest.fixture(scope="module")
def llama():
    model = decoder("llama")
    return treadle.transformers.compile(model), model


class Recorder(transformers.generation.BaseStreamer, list):
    def put(self, value):
        self.extend(value.flatten().tolist())

    def end(self):
        self.append("end")


def test_the_ways_to_generate(llama):
    fast, model = llama
    assert "each call updates 4 tensors in place" in td.explain(fast.step)
    check_generation(fast, model, prompts(6, 2))
    check_generation(fast, model, prompts(6, 2), do_sample=True, top_k=20, num_return_sequences=2)
    check_generation(fast, model, prompts(6, 2), num_beams=3)
    check_generation(fast, model, prompts(6), use_cache=False)
    check_generation(fast, model, prompts(6), cache_implementation="static")
    check_generation(fast, model, prompts(6), stopping_criteria=[lambda ids, _, **__: torch.tensor([ids.shape[1] > 8])])
    repeating = prompts(5)["input_ids"].repeat(1, 3)
    check_generation(fast, model, {"input_ids": repeating}, prompt_lookup_num_tokens=4, max_new_tokens=20)
    streamed, threads = Recorder(), torch.get_num_threads()
    assert [*fast.generate(repeating, streamer=streamed, max_new_tokens=4)[0].tolist(), "end"] == streamed
    assert torch.get_num_threads() == threads


def test_a_cache_goes_on_in_a_later_call(llama):
    fast, model = llama
    ids, cache = prompts(12)["input_ids"], transformers.DynamicCache()
    fast(ids[:, :7], cache=cache)
    expected = model.generate(ids, max_new_tokens=5).tolist()
    assert fast.generate(ids, cache=copy.deepcopy(cache), max_new_tokens=5).tolist() == expected
    assert cache.get_seq_length() == 7
    assert fast.generate(ids, cache=cache, max_new_tokens=5).tolist() == expected
    assert fast(ids, labels=ids).loss.item() == pytest.approx(model(ids, labels=ids).loss.item(), 1e-4)


def test_a_c_program_generates_from_the_saved_step(llama, tmp_path):
    fast, model = llama
    fast.step.save(tmp_path / "model.tdl")
    lines = deployed.run_program(
        deployed.ROOT / "build/examples/deploy/generate", [tmp_path / "model.tdl", "6", "9", "8"]
    )
    assert list(map(int, lines)) == model.generate(torch.tensor([[9, 8]]), max_new_tokens=6)[0, 2:].tolist()


def test_what_it_cannot_take(llama):
    fast, model = llama
    ids = prompts(4)["input_ids"]
    for misuse, message in [
        (lambda: fast(ids, output_attentions=True), 'does not take "output_attentions"'),
        (lambda: fast(inputs_embeds=torch.zeros(1, 2, 64)), 'does not take "inputs_embeds"'),
        (lambda: fast(ids, attention_mask=torch.ones(1, 5)), r"must have the shape \(1, 4\)"),
        (lambda: fast(ids + 300), "out of range"),
        (lambda: fast(ids, cache=model(ids).cache), "filled by another model"),
        (lambda: model(ids, cache=fast(ids).cache), "only that model can use it"),
        (lambda: treadle.transformers.compile(torch.nn.ReLU()), "expected a model of transformers"),
        (lambda: treadle.transformers.compile(model, state="auto"), 'but not "state"'),
    ]:
        with pytest.raises(td.Error, match=message):
            misuse()


def test_an_encoder():
    model = transformers.BertModel(transformers.BertConfig(**SMALL, **LLAMA)).eval()
    fast = treadle.transformers.compile(model)
    for inputs in (prompts(1), prompts(9, 4, side="right")):
        actual, expected = fast(**inputs), model(**inputs)
        assert type(actual) is type(expected)
        for name in expected:
            assert_close(actual[name].numpy(), expected[name].numpy(), 1e-4)
    assert len(fast(**inputs, return_dict=False)) == 2
    assert type(model) is transformers.BertModel


@pytest.mark.slow
def test_images_of_several_sizes():
    config = transformers.ResNetConfig(hidden_sizes=[8, 16], depths=[1, 1], embedding_size=8)
    model = transformers.ResNetForImageClassification(config).eval()
    fast = treadle.transformers.compile(model)
    for shape in [(1, 3, 32, 32), (3, 3, 32, 32), (1, 3, 48, 40), (2, 3, 64, 36)]:
        images = torch.randn(shape)
        assert_close(fast(images).logits.numpy(), model(images).logits.numpy(), 1e-4)


def test_a_second_start_comes_from_the_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("TREADLE_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("TREADLE_CACHE_MB", "100")
    model, ids = decoder("gpt2", n_layer=1), prompts(5)["input_ids"]
    first = treadle.transformers.compile(model)(ids).logits

    def refuse(*_, **__):
        raise RuntimeError("traced again")

    monkeypatch.setattr(torch.export, "export", refuse)
    assert torch.equal(treadle.transformers.compile(decoder("gpt2", n_layer=1))(ids).logits, first)
    for change in [
        lambda other: other.transformer.ln_f.bias.add_(1),
        lambda other: setattr(other.transformer.ln_f, "eps", 0.1),
        lambda other: setattr(other.transformer.ln_f, "settings", {"scale": 2}),
        lambda other: setattr(other.transformer.ln_f, "helper", object()),
        lambda other: other.lm_head.register_forward_hook(lambda *_: None),
        lambda other: monkeypatch.setattr(type(other.transformer.h[0].mlp), "forward", lambda _, x: x),
    ]:
        change(other := decoder("gpt2", n_layer=1))
        with pytest.raises(td.Error, match="traced again"):
            treadle.transformers.compile(other)


def test_the_cache_tells_apart_models_that_differ_in_a_function(monkeypatch, tmp_path):
    monkeypatch.setenv("TREADLE_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("TREADLE_CACHE_MB", "100")
    ids = prompts(5)["input_ids"]
    for scale in (2, 30):
        model = decoder("gpt2", n_layer=1)
        del model.transformer.h[0].mlp.act
        model.transformer.h[0].mlp.act = (lambda factor: lambda x: x * factor)(scale)
        assert norm_error(treadle.transformers.compile(model)(ids).logits, model(ids).logits) < 1e-5


SETTINGS = {"scale": 1}


class Scaled(torch.nn.Module):
    def forward(self, x):
        return x * SETTINGS["scale"]


@pytest.mark.parametrize("is_patch", [False, True])
def test_the_cache_is_not_used_for_code_that_may_read_a_global(is_patch, monkeypatch, tmp_path):
    monkeypatch.setenv("TREADLE_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("TREADLE_CACHE_MB", "100")
    ids, model = prompts(5)["input_ids"], decoder("gpt2", n_layer=1)
    if is_patch:
        monkeypatch.setattr(type(model.transformer.h[0].mlp.act), "forward", Scaled.forward)
    else:
        model.transformer.h[0].mlp.act = Scaled()
    for scale in (2, 30):
        monkeypatch.setitem(SETTINGS, "scale", scale)
        assert norm_error(treadle.transformers.compile(model)(ids).logits, model(ids).logits) < 1e-5


@pytest.mark.parametrize(
    ("options", "width", "error"),
    [
        pytest.param({}, 2, 1e-5, marks=pytest.mark.slow),
        pytest.param({"weights": "int8"}, 1, 0.05, marks=pytest.mark.slow),
        ({"weights": "int8", "precision": "int8"}, 1, 0.05),
    ],
)
def test_tied_embeddings_are_stored_once(options, width, error, tmp_path):
    model = decoder("llama", vocab_size=40_003, num_hidden_layers=1, tie_word_embeddings=True).bfloat16()
    fast, ids = treadle.transformers.compile(model, **options), torch.tensor([[5, 40_002, 77, 20_000]])
    assert saved_size(fast.step, tmp_path / "model.tdl") < 1.4 * width * 40_003 * 64
    assert norm_error(fast(ids).logits, model.float()(ids).logits) < error


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["float32", "int16"])
@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_a_trained_model_in_a_pipeline(name, precision):
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    texts = [
        transformers.pipeline("text-generation", each, tokenizer=tokenizer)(
            "The capital of France is", max_new_tokens=24, do_sample=False
        )
        for each in (treadle.transformers.compile(model, precision=precision), model)
    ]
    assert texts[0] == texts[1]


@pytest.mark.slow
def test_sentence_transformers():
    embedder = importlib.import_module("sentence_transformers").SentenceTransformer(
        "sentence-transformers/all-MiniLM-L6-v2"
    )
    texts = ["A compiler sees the whole model.", "Hello."]
    expected = embedder.encode(texts)
    embedder[0].model = treadle.transformers.compile(embedder[0].model, padding="attention_mask")
    assert_close(embedder.encode(texts), expected, 1e-4)
