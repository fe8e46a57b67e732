"""Architectures of transformers and timm, small and with random weights, under `torch.compile`.

Each matches eager mode, with at least 95% of its operations compiled.
"""

import pytest
import timm
import torch
import transformers
import treadle as td
from torch.utils import _pytree as pytree
from torch_support import DEVICE

VOCABULARY = 99
TOKENS = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
LAYERS = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 48}
ENCODER = TOKENS | LAYERS
DECODER = ENCODER | {"num_key_value_heads": 2, "head_dim": 8}
VISION = LAYERS | {"image_size": 32, "patch_size": 8}
GPT = TOKENS | {"n_embd": 32, "n_layer": 2, "n_head": 4}
T5 = TOKENS | {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4}
BOTH_SIDES = {"d_model": 32} | {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in {"layers": 1, "attention_heads": 4, "ffn_dim": 48}.items()
}
SOUND = LAYERS | {"conv_dim": (16, 16), "conv_stride": (5, 2), "conv_kernel": (10, 3), "num_conv_pos_embeddings": 16}


def text():
    """A batch with padding."""
    mask = (torch.arange(12) < torch.tensor([[12], [7]])).long()
    return {"input_ids": torch.randint(3, VOCABULARY, (2, 12)) * mask, "attention_mask": mask}


def answer():
    return {"decoder_input_ids": torch.randint(3, VOCABULARY, (2, 5))}


def image():
    return {"pixel_values": torch.randn(2, 3, 32, 32)}


def sound():
    return {"input_values": torch.randn(2, 400)}


def spectrogram():
    return {"input_features": torch.randn(2, 16, 40)}


# By model type: the automatic class, the configuration, and what makes the inputs.
TRANSFORMERS = {
    "bert": ("ForMaskedLM", ENCODER, text),
    "roberta": ("ForSequenceClassification", ENCODER, text),
    "distilbert": ("", TOKENS | {"dim": 32, "n_layers": 2, "n_heads": 4, "hidden_dim": 48}, text),
    "albert": ("", ENCODER | {"embedding_size": 16}, text),
    "electra": ("ForTokenClassification", ENCODER | {"embedding_size": 16}, text),
    "deberta-v2": ("", ENCODER | {"relative_attention": True, "position_buckets": 8, "pos_att_type": ["p2c"]}, text),
    "mpnet": ("", ENCODER, text),
    "modernbert": ("", ENCODER | {"local_attention": 4, "cls_token_id": 1, "sep_token_id": 2}, text),
    "fnet": ("", ENCODER, lambda: {"input_ids": text()["input_ids"]}),
    "gpt2": ("ForCausalLM", GPT, text),
    "gptj": ("ForCausalLM", GPT | {"rotary_dim": 4}, text),
    "gpt_neox": ("ForCausalLM", ENCODER, text),
    "opt": ("ForCausalLM", ENCODER | {"ffn_dim": 48, "word_embed_proj_dim": 32}, text),
    "bloom": ("ForCausalLM", GPT, text),
    "falcon": ("ForCausalLM", ENCODER, text),
    "llama": ("ForCausalLM", DECODER, text),
    "mistral": ("ForCausalLM", DECODER | {"sliding_window": 4}, text),
    "mixtral": ("ForCausalLM", DECODER | {"num_local_experts": 4}, text),
    "qwen3": ("ForCausalLM", DECODER, text),
    "qwen3_moe": (
        "ForCausalLM",
        DECODER | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
        text,
    ),
    "gemma2": ("ForCausalLM", DECODER | {"sliding_window": 4}, text),
    "phi3": ("ForCausalLM", DECODER, text),
    "mamba": ("ForCausalLM", TOKENS | {"hidden_size": 16, "num_hidden_layers": 1, "state_size": 4}, text),
    "t5": ("ForSeq2SeqLM", T5, text, answer),
    "bart": ("ForSeq2SeqLM", TOKENS | BOTH_SIDES, text, answer),
    "whisper": ("", TOKENS | BOTH_SIDES | {"num_mel_bins": 16, "max_source_positions": 20}, spectrogram, answer),
    "wav2vec2": ("", SOUND, sound),
    "vit": ("ForImageClassification", VISION, image),
    "dinov2": ("", VISION | {"image_size": 48}, image),
    "beit": ("", VISION | {"use_relative_position_bias": True}, image),
    "swin": ("", {"image_size": 32, "embed_dim": 8, "depths": [2, 1], "num_heads": [2, 2], "window_size": 4}, image),
    "segformer": ("ForSemanticSegmentation", {"depths": [1] * 4, "hidden_sizes": [8, 8, 10, 16]}, image),
    "clip": ("", {"text_config": ENCODER, "vision_config": VISION, "projection_dim": 16}, text, image),
    "siglip": ("", {"text_config": ENCODER, "vision_config": VISION}, text, image),
}

SMALL_VIT = {"img_size": 64, "embed_dim": 48, "depth": 2, "num_heads": 2}
SMALL_SWIN = {"img_size": 64, "embed_dim": 16, "depths": (2, 1), "num_heads": (2, 2), "window_size": 4}
TIMM = {
    "resnet18": {"layers": (1, 1, 1, 1), "channels": (8, 16, 16, 32)},
    "seresnext26d_32x4d": {"layers": (1, 1, 1, 1), "channels": (16, 16, 32, 32), "cardinality": 4, "base_width": 16},
    "res2net50_26w_4s": {"layers": (2, 1, 1, 1), "channels": (16, 16, 32, 32)},
    "resnest14d": {"channels": (16, 16, 32, 32)},
    "densenet121": {"block_config": (2, 2), "growth_rate": 8},
    "regnety_002": {},
    "test_efficientnet": {},
    "tf_mobilenetv3_small_minimal_100": {},
    "test_nfnet": {},
    "test_byobnet": {},
    "convnextv2_atto": {"depths": (1, 1, 1, 1), "dims": (8, 16, 16, 32)},
    "mobilevit_xxs": {},
    "hgnetv2_b0": {},
    "edgenext_xx_small": {"depths": (1, 2, 2, 2)},
    "gmlp_ti16_224": {"img_size": 64},
    "vit_tiny_patch16_224": SMALL_VIT,
    "eva02_tiny_patch14_224": SMALL_VIT | {"patch_size": 16},
    "cait_xxs24_224": SMALL_VIT,
    "xcit_nano_12_p16_224": SMALL_VIT,
    "swin_tiny_patch4_window7_224": SMALL_SWIN,
    "swinv2_tiny_window8_256": SMALL_SWIN,
    "pvt_v2_b0": {"depths": (1, 1, 1, 1)},
    "levit_128s": {"img_size": 64, "depth": (1, 1, 1)},
}
IN_THE_QUICK_SUITE = ("llama", "vit_tiny_patch16_224")


def cases(names):
    return [pytest.param(name, marks=() if name in IN_THE_QUICK_SUITE else pytest.mark.slow) for name in names]


def tensors_of(results):
    return [x for x in pytree.tree_leaves(results) if torch.is_tensor(x)]


def check_architecture(model, *args, **kwargs):
    args, kwargs = pytree.tree_map(lambda x: x.to(DEVICE), (args, kwargs))
    # A new model has many weights of 0 or 1, which would hide whole branches.
    with torch.no_grad():
        for weight in model.to(DEVICE).eval().parameters():
            weight += 0.05 * torch.randn_like(weight)
        expected = tensors_of(model(*args, **kwargs))
    results = []
    explanation = td.explain(lambda: results.append(model(*args, **kwargs)))
    print(explanation)
    assert expected
    for ours, theirs in zip(tensors_of(results), expected, strict=True):
        torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-4 * theirs.abs().max().item())
    assert explanation.total >= 10
    assert explanation.share >= 0.95


@pytest.mark.parametrize("name", cases(TRANSFORMERS))
def test_transformers(name):
    torch.manual_seed(0)
    head, options, *makers = TRANSFORMERS[name]
    model = getattr(transformers, f"AutoModel{head}").from_config(transformers.AutoConfig.for_model(name, **options))
    check_architecture(model, **{key: value for make in makers for key, value in make().items()})


@pytest.mark.parametrize("name", cases(TIMM))
def test_timm(name):
    torch.manual_seed(0)
    check_architecture(timm.create_model(name, num_classes=10, **TIMM[name]), torch.randn(2, 3, 64, 64))
