"""Models of the suite, quantized by the peers' own tools."""

import importlib.util
import logging
import os
import sys
from pathlib import Path
from typing import Any

import models
from cases import Feeds
from real_inputs import samples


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


def may_saturate() -> bool:
    """ONNX Runtime's guide then advises weights of 7 bits."""
    return "vnni" not in Path("/proc/cpuinfo").read_text()


def static(name: str, *, narrows: bool = False) -> Path:
    """In QDQ form. With `narrows`, it follows that advice."""
    options = {"per_channel": True, "reduce_range": narrows and may_saturate()}
    return models.exported(
        f"static{8 - options['reduce_range']}_{name}",
        lambda path: quantize_statically(prepared(name), path, samples(name), "QDQ", **options),
    )


def dynamic(name: str) -> Path:
    """Convolutions stay floats, in which ONNX Runtime runs them faster."""
    from onnxruntime.quantization import quantize_dynamic

    options = {"per_channel": True, "reduce_range": may_saturate()}
    return models.exported(
        f"dynamic{8 - options['reduce_range']}_{name}",
        lambda path: quantize_dynamic(prepared(name), path, ["MatMul", "Attention"], **options),
    )


def for_openvino(name: str) -> Path:
    """By NNCF, with its settings for transformers where they apply. Without that package, there is no such file."""
    path = models.EXPORTS / f"nncf_{name}.xml"
    if not path.exists() and importlib.util.find_spec("nncf"):
        # Neither then sends usage statistics.
        sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
        os.environ["NNCF_CI"] = "1"
        nncf, openvino = map(importlib.import_module, ("nncf", "openvino"))
        kind = None if name == "resnet50" else nncf.ModelType.TRANSFORMER
        source, calls = openvino.Core().read_model(getattr(models, name)()), samples(name)
        openvino.save_model(
            nncf.quantize(source, nncf.Dataset(calls), subset_size=len(calls), model_type=kind), path, False
        )
    return path


def four_bits(source: Path, path: Path, **options: Any) -> None:
    """The matrices and the embeddings, by default in blocks of 32."""
    from onnxruntime.quantization import matmul_nbits_quantizer as q

    import onnx

    logging.getLogger().setLevel(logging.WARNING)  # That import has made every library talkative.
    options = {"block_size": 32, "is_symmetric": True, "op_types_to_quantize": ("MatMul", "Gather")} | options
    quantizer = q.MatMulNBitsQuantizer(onnx.load(source), **options)
    quantizer.process()
    quantizer.model.save_model_to_file(path)


def smollm() -> Path:
    return models.exported("int4_smollm", lambda path: four_bits(models.smollm(), path, accuracy_level=4))
