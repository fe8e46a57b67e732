"""Detection models from ONNX, with their post-processing, against PyTorch."""

import detr
import models
import numpy as np
import pytest
import torch
import treadle as td
from PIL import Image

from support import assert_equal


def test_one_compile_of_detr_serves_any_image_size():
    model, module = td.compile(detr.export()), detr.load_module()
    pixels = detr.preprocess(detr.sample_photograph())
    for batch in (pixels[..., ::2, ::2], pixels[..., :97, :333], np.concatenate([pixels, -pixels])[..., ::3, ::7]):
        with torch.no_grad():
            expected = module(torch.tensor(batch))
        for actual, wanted in zip(model(batch), (expected.logits, expected.pred_boxes), strict=True):
            np.testing.assert_allclose(actual, wanted.numpy(), rtol=0, atol=1e-3, strict=True)


def test_the_detr_example_draws_what_it_finds(tmp_path, capsys):
    detr.main(None, str(tmp_path / "found.png"))
    assert {"cup", "spoon"} <= {line.split(":")[0] for line in capsys.readouterr().out.splitlines()}
    assert (np.asarray(Image.open(tmp_path / "found.png")) == [0, 255, 0]).all(axis=2).sum() > 1000


@pytest.mark.parametrize(("threshold", "count"), [(models.SCORE_THRESHOLD, 100), (0.99, 0)])
@pytest.mark.sample(0.5)
def test_faster_rcnn(threshold, count):
    model, module = td.compile(models.faster_rcnn(threshold)), models.faster_rcnn_module(threshold)
    photograph = models.photograph()
    # At other sizes, the exporter's own arithmetic may scale the image to a pixel less than PyTorch does.
    for image in (photograph[:, :320, :500], photograph[:, :, 200:520]):
        with torch.no_grad():
            expected = {name: value.numpy() for name, value in module([torch.tensor(image)])[0].items()}
        actual = model.run({"image": image})
        assert len(expected["labels"]) == count
        assert_equal(actual["labels"], expected["labels"])
        np.testing.assert_allclose(actual["scores"], expected["scores"], rtol=1e-3, strict=True)
        np.testing.assert_allclose(actual["boxes"], expected["boxes"], rtol=0, atol=1e-2, strict=True)
