"""Text models on padded batches, by every route into Treadle."""

import subprocess
import sys
import warnings

import numpy as np
import pytest
import torch
import transformers
import treadle as td
from onnxruntime.transformers.optimizer import optimize_model
from torch.export import Dim
from torch_support import by_backend, counting_compiles

import onnx
from support import assert_close, assert_equal, norm_error, session_of

SIZES = {"vocab_size": 100, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "pad_token_id": 0}
CONFIGS = {
    "bert": {},
    "mpnet": {},
    "t5": {"d_kv": 16, "d_ff": 48},
    "deberta-v2": {
        "relative_attention": True,
        "pos_att_type": ["p2c", "c2p"],
        "position_buckets": 16,
        "pooler_hidden_size": 32,
    },
    "modernbert": {"local_attention": 8, "global_attn_every_n_layers": 2},
    "mistral": {"num_key_value_heads": 1, "sliding_window": 6, "use_cache": False},
    "gpt2": {"use_cache": False},
}
NAMES = ["input_ids", "attention_mask"]


class Text(torch.nn.Module):
    """The head is "mean", "classifier" or "tokens"."""

    def __init__(self, kind, head, **settings):
        super().__init__()
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(kind, **SIZES | {"intermediate_size": 48} | CONFIGS[kind] | settings)
        maker = transformers.AutoModelForTextEncoding if kind == "t5" else transformers.AutoModel
        self.inner = (transformers.AutoModelForSequenceClassification if head == "classifier" else maker).from_config(
            config
        )
        self.head = head
        for weight in self.parameters():
            weight.data += torch.randn_like(weight) * 0.8 * weight.shape[-1] ** -0.5
        self.eval().requires_grad_(False)

    def forward(self, input_ids, attention_mask):
        tokens = self.inner(input_ids=input_ids, attention_mask=attention_mask)[0]
        if self.head != "mean":
            return tokens
        mask = attention_mask[..., None].expand(tokens.size()).to(tokens.dtype)
        return (tokens * mask).sum(1) / mask.sum(1).clamp(min=1e-9)


def batch(length=90):
    """Padded on the right, on the left, with holes, all hidden, with one token, and with no padding."""
    rng = np.random.default_rng(length)
    places = np.arange(length)
    rows = [places < length // 4, places >= length // 3, rng.random(length) < 0.5, places < 0, places < 1, places >= 0]
    mask = np.array(rows, "i8")
    return {"input_ids": rng.integers(3, 100, mask.shape) * mask, "attention_mask": mask}


def tensors(feeds):
    return tuple(map(torch.from_numpy, feeds.values()))


def traced(module):
    return td.from_torch(module, tensors(batch(11)), dynamic_shapes=[{0: Dim.DYNAMIC, 1: Dim.DYNAMIC}] * 2)


def exported(module, route, folder):
    path, axes = str(folder / "model.onnx"), {0: "batch", 1: "length"}
    options = {"dynamo": False, "opset_version": 17, "dynamic_axes": dict.fromkeys(NAMES, axes)}
    if route == "dynamo":
        options = {"dynamic_shapes": (axes, axes), "verbose": False}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(module, tensors(batch(11)), path, input_names=NAMES, output_names=["y"], **options)
        if route == "optimizer":
            optimize_model(path, "bert", 2, 32, opt_level=2).save_model_to_file(path)
    return path


@pytest.mark.parametrize(
    ("kind", "head", "route"),
    [
        *((kind, "mean", "torchscript") for kind in CONFIGS),
        *((kind, "mean", "pytorch") for kind in ("mpnet", "t5")),
        ("modernbert", "mean", "dynamo"),
        ("bert", "mean", "optimizer"),
        *(("bert", "classifier", route) for route in ("torchscript", "dynamo", "optimizer", "pytorch")),
        ("deberta-v2", "classifier", "torchscript"),
        *(("mistral", "classifier", route) for route in ("torchscript", "dynamo", "pytorch")),
    ],
)
def test_padding_is_skipped_unasked(kind, head, route, tmp_path, monkeypatch):
    monkeypatch.setenv("TREADLE_POISON", "1")
    module = Text(kind, head, **({"attn_implementation": "eager"} if route == "optimizer" else {}))
    source = traced(module) if route == "pytorch" else exported(module, route, tmp_path)
    model = td.compile(source)
    assert 'that "attention_mask" hides are skipped in' in td.explain(model)
    assert "and 2 attentions." in td.explain(model)
    assert "since" not in td.explain(model)
    for feeds in (batch(90), batch(5)):
        expected = module(*tensors(feeds)).numpy() if route == "pytorch" else session_of(source).run(None, feeds)[0]
        assert_close(model(**feeds), expected)


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    """It returns every token."""
    return exported(Text("bert", "tokens"), "torchscript", tmp_path_factory.mktemp("encoder"))


def test_a_model_that_returns_every_token_computes_them_all(encoder):
    model = td.compile(encoder)
    assert 'are computed, since the output "y" has a row for each' in td.explain(model)
    assert_close(model(**batch()), session_of(encoder).run(None, batch())[0])


@pytest.mark.parametrize("dims", [{}, {"batch": 6, "length": 32}])
def test_the_option_gives_zeros(encoder, dims, target):
    model, feeds = td.compile(encoder, padding="attention_mask", dims=dims, target=target), batch(32)
    actual, is_token = model(**feeds), feeds["attention_mask"] == 1
    assert_close(actual[is_token], session_of(encoder).run(None, feeds)[0][is_token])
    assert_equal(actual[~is_token], np.zeros(((~is_token).sum(), 32), "f4"))


@pytest.mark.parametrize("route", ["from_torch", "a name for each input"])
def test_the_option_gives_zeros_where_the_mask_has_symbols_of_its_own(route, tmp_path):
    module, feeds = Text("bert", "tokens"), {name: torch.tensor(array) for name, array in batch(32).items()}
    if route == "from_torch":
        source = td.from_torch(module, (), feeds, dynamic_shapes=dict.fromkeys(NAMES, (Dim.DYNAMIC, Dim.DYNAMIC)))
    else:
        source = onnx.load(exported(module, "torchscript", tmp_path))
        for value in source.graph.input:
            for dimension in value.type.tensor_type.shape.dim:
                dimension.dim_param += f" of {value.name}"
    model = td.compile(source, padding="attention_mask")
    assert_close(model(**feeds).numpy(), (module(**feeds) * feeds["attention_mask"][..., None]).numpy())
    assert "are skipped in" in td.explain(model)


def test_the_option_checks_that_the_mask_fits_and_spares_other_outputs():
    x, mask = td.input("x", ("b", "n")), td.input("mask", ("rows", "columns"))
    target, table = td.input("target", ("b", "m")), td.input("table", ("n", "n"))
    graph = td.Graph([x, mask, target, table], [x + 1, td.sum(x * mask), target + 1, table + 1])
    model, ones, eye = td.compile(graph, padding="mask"), np.ones((2, 2), "f4"), np.eye(2, dtype="f4")
    zeroed, _, *others = model(ones, eye, ones, ones)
    assert_equal(zeroed, 2 * eye)
    assert_equal(np.stack(others), np.full((2, 2, 2), 2, "f4"))
    with pytest.raises(td.Error, match=r'padding: "mask" has the size 1 on axis 0, but the output .* has 2'):
        model(ones, eye[:1], ones, ones)


def test_the_option_spares_an_output_whose_width_is_the_length(tmp_path):
    path, feeds = exported(Text("bert", "mean"), "torchscript", tmp_path), batch(32)
    model = td.compile(path, padding="attention_mask", dims={"length": 32})
    assert_close(model(**feeds), session_of(path).run(None, feeds)[0])


def test_the_option_is_a_part_of_the_cache_key_and_the_remarks_are_saved(encoder, tmp_path, monkeypatch):
    monkeypatch.setenv("TREADLE_CACHE_MB", "100")
    monkeypatch.setenv("TREADLE_CACHE_DIR", str(tmp_path / "cache"))
    assert "skipped" not in td.explain(td.compile(encoder))
    td.compile(encoder, padding="attention_mask").save(tmp_path / "model.tdl")
    assert "are skipped in 8 products" in td.explain(td.load(tmp_path / "model.tdl"))


def test_the_option_needs_a_mask(encoder):
    with pytest.raises(td.Error, match='padding: the model has no input "mask"; its inputs are "input_ids", "att'):
        td.compile(encoder, padding="mask")
    with pytest.raises(td.Error, match="padding must be the name of an input"):
        td.compile(encoder, padding=True)
    x = td.input("x", (3,))
    with pytest.raises(td.Error, match=r'padding: "x" must have the shape \(batch, tokens\), not \(3\)'):
        td.compile(td.Graph([x], {"y": x + 1}), padding="x")


def test_a_hook_sees_every_token_and_is_named(encoder):
    seen, name = [], "/inner/encoder/layer.0/output/Add_output_0"
    model = td.compile(encoder, padding="attention_mask", hooks={name: lambda x: seen.append(x.shape)})
    model(**batch(9))
    assert seen == [(6, 9, 32)]
    assert "are computed, since" in td.explain(model)
    assert name.removesuffix("_output_0") in td.explain(model)


def test_memory_follows_the_tokens(tmp_path):
    path = exported(Text("bert", "mean", intermediate_size=512), "torchscript", tmp_path)
    model = td.compile(path, memory_limit=16 << 20)
    ids = np.ones((200, 512), "i8")
    assert model(ids, ids * (np.arange(512) < 5)).shape == (200, 32)
    with pytest.raises(td.Error, match="memory"):
        model(ids, ids)


@pytest.mark.parametrize(
    ("options", "most"),
    [
        ({"precision": "bfloat16"}, 2e-2),
        ({"precision": "int16"}, 2e-3),
        ({"precision": "int8"}, 5e-2),
        ({"weights": "int4"}, 0.4),
    ],
)
def test_a_lower_precision(options, most, tmp_path):
    path = exported(Text("bert", "mean", hidden_size=128, intermediate_size=256), "torchscript", tmp_path)
    model = td.compile(path, **options)
    assert "are skipped in" in td.explain(model)
    assert 1e-5 < norm_error(model(**batch()), session_of(path).run(None, batch())[0]) < most


def test_a_source_and_a_target_have_masks_of_their_own(tmp_path):
    torch.manual_seed(0)
    inner = transformers.T5Model(transformers.T5Config(**SIZES | CONFIGS["t5"], num_decoder_layers=2, use_cache=False))

    class Scorer(torch.nn.Module):
        def forward(self, source, source_mask, target, target_mask):
            return (self.inner(source, source_mask, target, target_mask)[0] * target_mask[..., None]).sum(1)

    module, arguments = Scorer(), (*tensors(batch(70)), *tensors(batch(9)))
    module.inner = inner.eval().requires_grad_(False)
    axes = {f"{side}{part}": {0: "rows", 1: side} for side in ("source", "target") for part in ("", "_mask")}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            module.eval(), arguments, tmp_path / "t5.onnx", input_names=list(axes), dynamic_axes=axes, dynamo=False
        )
    model = td.compile(tmp_path / "t5.onnx")
    assert '"source_mask" hides are skipped' in td.explain(model)
    assert '"target_mask" hides are skipped' in td.explain(model)
    assert_close(model(*arguments).numpy(), module(*arguments).numpy())


def test_torch_compile():
    module, arguments = Text("bert", "mean"), tensors(batch())
    with counting_compiles():
        assert_close(by_backend(module)(*arguments).numpy(), module(*arguments).numpy())


def test_only_the_last_logits_of_a_prompt_are_computed():
    class NextToken(torch.nn.Module):
        def forward(self, ids):
            return self.inner(ids).logits[:, -1]

    module, ids = NextToken(), torch.randint(100, (1, 400))
    config = transformers.LlamaConfig(**SIZES | {"vocab_size": 50_000}, intermediate_size=48, use_cache=False)
    module.inner = transformers.LlamaForCausalLM(config).eval().requires_grad_(False)
    # All the logits would take 80 MB.
    model = td.compile(td.from_torch(module, (ids,), dynamic_shapes=[{1: Dim.DYNAMIC}]), memory_limit=8 << 20)
    assert "Unread rows: skipped in 6 products and 1 attention" in td.explain(model)
    assert_close(model(ids).numpy(), module(ids).numpy())


def test_the_command(encoder):
    command = [sys.executable, "-m", "treadle", "show", encoder, "--padding", "attention_mask"]
    shown = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert shown.endswith(
        '# Padding: the tokens that "attention_mask" hides are skipped in 8 products and 2 attentions.\n'
    )
