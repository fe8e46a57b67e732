"""Models of the suite, quantized by ONNX Runtime's own tools."""

import logging
from pathlib import Path
from typing import Any

import models
import numpy as np
from cases import CASES, Feeds

PHOTOGRAPHS = ["astronaut", "chelsea", "coffee", "rocket"]


def images() -> Any:
    """Four photographs, as ImageNet classifiers take them."""
    import skimage.data
    import skimage.transform

    pixels = np.stack([skimage.transform.resize(getattr(skimage.data, name)(), (224, 224)) for name in PHOTOGRAPHS])
    return ((pixels - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]).transpose(0, 3, 1, 2).astype("f4", order="C")


def quantize_statically(source: Path, path: Path, calls: list[Feeds], form: str, **options: Any) -> None:
    """`form` is "QDQ" or "QOperator". The activations are unsigned, which is what ONNX Runtime is fastest with."""
    from onnxruntime import quantization as q

    remaining = iter(calls)
    reader = type("Reader", (q.CalibrationDataReader,), {"get_next": lambda _: next(remaining, None)})()
    q.quantize_static(source, path, reader, q.QuantFormat[form], **{"activation_type": q.QuantType.QUInt8} | options)


def prepared(name: str) -> Path:
    """With the constants folded that the quantizer would take for activations."""
    from onnxruntime.quantization.shape_inference import quant_pre_process

    source = getattr(models, name)()
    return models.exported(f"prepared_{name}", lambda path: quant_pre_process(source, path, skip_symbolic_shape=True))


def static(name: str, form: str) -> Path:
    """QDQ has a scale for each channel of a weight, and QOperator one for the whole."""
    calls = [{"pixel_values": image[None]} for image in images()] + [CASES[name].feeds()]
    return models.exported(
        f"{form}_{name}", lambda path: quantize_statically(prepared(name), path, calls, form, per_channel=form == "QDQ")
    )


def dynamic(name: str) -> Path:
    from onnxruntime.quantization import quantize_dynamic

    return models.exported(f"dynamic_{name}", lambda path: quantize_dynamic(prepared(name), path))


def four_bits(source: Path, path: Path, **options: Any) -> None:
    """The matrices and the embeddings, by default in blocks of 32."""
    import onnx
    from onnxruntime.quantization import matmul_nbits_quantizer as q

    logging.getLogger(q.__name__).setLevel(logging.ERROR)
    options = {"block_size": 32, "is_symmetric": True, "op_types_to_quantize": ("MatMul", "Gather")} | options
    quantizer = q.MatMulNBitsQuantizer(onnx.load(source), **options)
    quantizer.process()
    quantizer.model.save_model_to_file(path)


def smollm() -> Path:
    return models.exported("int4_smollm", lambda path: four_bits(models.smollm(), path, accuracy_level=4))
