"""Hugging Face's models: `generate()` under the back end, and images of any size through `td.from_torch`.

The slow tests take trained models. Their quick twins take tiny random ones.
"""

import pytest
import torch
import transformers
from torch.export import Dim
from torch_support import by_backend, counting_compiles, traced


def check_generation(model, count, **prompt):
    options = {"max_new_tokens": count, "min_new_tokens": count, "do_sample": False, **prompt}
    expected = model.generate(**options)
    parts = [model, model.get_encoder()] if model.config.is_encoder_decoder else [model]
    for part in parts:
        part.forward = by_backend(part.forward)
    with counting_compiles() as compiles:
        assert model.generate(**options).tolist() == expected.tolist()
    # Besides an encoder: the first step, the second, and then one graph for every length of the cache.
    assert len(parts) + 1 <= len(compiles) <= len(parts) + 2


def test_a_tiny_decoder_generates_as_in_eager_mode():
    torch.manual_seed(0)
    config = transformers.GPT2Config(
        n_layer=1, n_embd=8, n_head=2, vocab_size=50, bos_token_id=0, eos_token_id=0, initializer_range=1.0
    )
    check_generation(transformers.GPT2LMHeadModel(config).eval(), 6, input_ids=torch.tensor([[3, 9, 4]]))


@pytest.mark.slow
@pytest.mark.parametrize("cache", [None, "static"])
def test_prompts_of_new_lengths_need_no_more_compiles(cache):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=50, initializer_range=1.0, **sizes))
    prompts = [torch.randint(3, 50, (1, length)) for length in (3, 8, 5, 13, 21)]
    options = {"max_new_tokens": 5, "min_new_tokens": 5, "do_sample": False, "cache_implementation": cache}
    expected = [model.eval().generate(prompt, **options).tolist() for prompt in prompts]
    model.forward, counts = by_backend(model.forward), []
    with counting_compiles() as compiles:
        for prompt, tokens in zip(prompts, expected, strict=True):
            assert model.generate(prompt, **options).tolist() == tokens
            counts.append(len(compiles))
    assert counts[1] == counts[-1] <= 5


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "name"),
    [("AutoModelForCausalLM", "distilbert/distilgpt2"), ("AutoModelForSeq2SeqLM", "google/flan-t5-small")],
)
def test_a_language_model_generates_as_in_eager_mode(kind, name):
    prompt = transformers.AutoTokenizer.from_pretrained(name)(
        "Translate to German: The weaver pressed the treadle, and", return_tensors="pt"
    )
    check_generation(getattr(transformers, kind).from_pretrained(name), 16, **prompt)


@pytest.mark.slow
def test_whisper_generates_as_in_eager_mode():
    name, seconds = "openai/whisper-tiny", torch.arange(48000) / 16000
    sound = torch.sin(2000 * seconds * (1 + seconds)) * torch.sin(9 * seconds)
    features = transformers.AutoFeatureExtractor.from_pretrained(name)(sound, sampling_rate=16000, return_tensors="pt")
    model = transformers.WhisperForConditionalGeneration.from_pretrained(name)
    check_generation(model, 12, language="en", **features)


class Results(torch.nn.Module):
    def __init__(self, model, *names):
        super().__init__()
        self.model, self.names = model.eval(), names

    def forward(self, inputs):
        results = self.model(*inputs)
        return [results[name] for name in self.names]


def check_image_sizes(module, sizes, has_mask=False, tolerance=1e-4):
    """The first size is the example's."""

    def inputs(height, width):
        mask = (torch.arange(width) < width * 0.8).expand(1, height, width).long()
        return [torch.randn(1, 3, height, width), mask][: 1 + has_mask]

    torch.manual_seed(0)
    dims = [{2: Dim.AUTO, 3: Dim.AUTO}, {1: Dim.AUTO, 2: Dim.AUTO}][: 1 + has_mask]
    model = traced(module, inputs(*sizes[0]), dynamic_shapes=[dims])
    for size in sizes:
        given = inputs(*size)
        with torch.no_grad():
            for actual, expected in zip(model(given), module(given), strict=True):
                torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance * expected.abs().max())


def test_patches_of_an_image_of_any_size():
    convolution = torch.nn.Conv2d(3, 8, 16, 16)
    dims = ({2: Dim.AUTO, 3: Dim.AUTO},)
    model = traced(lambda x: convolution(x).flatten(2).transpose(1, 2), torch.randn(1, 3, 64, 48), dynamic_shapes=dims)
    for size in [(64, 48), (100, 35), (16, 70), (16, 16)]:
        x = torch.randn(1, 3, *size)
        torch.testing.assert_close(model(x), convolution(x).flatten(2).transpose(1, 2), rtol=1e-4, atol=1e-5)


def test_a_tiny_dinov2_takes_any_size():
    config = transformers.Dinov2Config(hidden_size=8, num_hidden_layers=1, num_attention_heads=2, image_size=56)
    check_image_sizes(Results(transformers.Dinov2Model(config), "last_hidden_state"), [(70, 42), (42, 42), (30, 99)])


@pytest.mark.slow
def test_dinov2_takes_any_size():
    module = Results(transformers.AutoModel.from_pretrained("facebook/dinov2-small"), "last_hidden_state")
    check_image_sizes(module, [(224, 280), (224, 224), (602, 518), (150, 333)])


@pytest.mark.slow
def test_detr_takes_any_size():
    model = transformers.DetrForObjectDetection.from_pretrained("facebook/detr-resnet-50")
    sizes = [(800, 1216), (320, 320), (417, 250)]
    check_image_sizes(Results(model, "logits", "pred_boxes"), sizes, has_mask=True, tolerance=1e-3)
