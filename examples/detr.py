"""Finds the objects in a photograph with DETR, and draws their boxes. One compile serves any image size.

Usage: detr.py [PHOTOGRAPH [RESULT.png]]. PyTorch is used once, to export the trained model to ONNX.
"""

import os
import sys
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import treadle as td
from PIL import Image, ImageDraw, ImageOps

NAME = "facebook/detr-resnet-50"
EXPORT = Path(__file__).resolve().parent.parent / "build" / "models" / "detr.onnx"


def load_module() -> Any:
    from transformers import DetrForObjectDetection

    return DetrForObjectDetection.from_pretrained(NAME).eval()


def export() -> Path:
    """The model takes pixel_values, (batch, 3, height, width), and gives logits and boxes."""
    if not EXPORT.exists():
        import torch

        def forward(self: Any, pixel_values: Any) -> Any:
            result = self.inner(pixel_values)
            return result.logits, result.pred_boxes

        wrapper = type("Detector", (torch.nn.Module,), {"forward": forward})()
        wrapper.inner = load_module()
        EXPORT.parent.mkdir(parents=True, exist_ok=True)
        draft = EXPORT.with_suffix(f".{os.getpid()}")
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            torch.onnx.export(
                wrapper.eval(),
                (torch.zeros(2, 3, 96, 128),),
                draft,
                input_names=["pixel_values"],
                output_names=["logits", "boxes"],
                dynamic_axes={"pixel_values": {0: "batch", 2: "height", 3: "width"}},
                opset_version=17,
                dynamo=False,
            )
        draft.rename(EXPORT)
    return EXPORT


def sample_photograph() -> Any:
    """A cup of coffee, by Rachel Michetti (CC0), from scikit-image."""
    import skimage.data

    return Image.fromarray(skimage.data.coffee())


def preprocess(image: Any) -> Any:
    """Scales the shorter side to 800 pixels, or the longer to 1333, and normalises the colours."""
    scale = min(800 / min(image.size), 1333 / max(image.size))
    resized = image.resize([max(round(side * scale), 1) for side in image.size], Image.Resampling.BILINEAR)
    pixels = (np.asarray(resized) / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    return pixels.transpose(2, 0, 1)[None].astype(np.float32, order="C")


def compile_detector(threshold: float = 0.8) -> td.Model:
    """DETR and its post-processing as one graph. How many objects it returns depends on the data."""
    detr = td.from_onnx(export(), dims={"batch": 1})
    logits, boxes = detr.outputs
    chances = td.nn.softmax(logits[0])[:, :-1]  # The last class is "no object".
    scores, labels = td.max(chances, axis=1), td.argmax(chances, axis=1)
    centres, sizes = boxes[0, :, :2], boxes[0, :, 2:]
    corners = td.concatenate([centres - sizes / 2, centres + sizes / 2], axis=1)
    found = scores > threshold
    return td.compile(td.Graph(detr.inputs, [corners[found], labels[found], scores[found]]))


def main(photograph: str | None = None, result: str = "detections.png") -> None:
    from transformers import AutoConfig

    names = AutoConfig.from_pretrained(NAME).id2label
    image = ImageOps.exif_transpose(Image.open(photograph)).convert("RGB") if photograph else sample_photograph()
    detections = compile_detector()(preprocess(image))
    canvas = ImageDraw.Draw(image)
    for corners, label, score in zip(*detections, strict=True):
        box = [round(float(x)) for x in corners * np.tile(image.size, 2)]
        canvas.rectangle(box, outline="lime", width=3)
        canvas.text((box[0] + 5, box[1] + 3), f"{names[label]} {score:.0%}", fill="lime")
        print(f"{names[label]}: {score:.0%} at {box}")
    image.save(result)
    print(f"Wrote {result}.")


if __name__ == "__main__":
    main(*sys.argv[1:])
