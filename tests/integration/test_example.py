"""The training example, at a tiny size."""

import torch
from PIL import Image

from examples import data, segment
from examples.unet import AxialUNet
from tests.support.backends import CPU, REFERENCE


def test_loss_curve_matches_the_reference():
    images, loss_curves = data.make_synthetic_dataset(4, 24, False), []
    for backend in (CPU, REFERENCE):
        torch.manual_seed(0)
        with backend():
            loss_curves.append([*segment.train(AxialUNet(4, 4).double(), images, 20, 4)])
    torch.testing.assert_close(*loss_curves, rtol=1e-6, atol=0)
    assert loss_curves[0][-1] < 0.8 * loss_curves[0][0]


def test_training_on_a_data_directory_reaches_a_high_iou(tmp_path):
    masks = torch.zeros(6, 16, 16, dtype=torch.uint8)
    for index, mask in enumerate(masks):
        mask[2 * index : 2 * index + 6], mask[:, 0] = 1, data.IGNORE_INDEX
        for directory, pixels in (("images", 200 * (mask == 1).byte()), ("masks", mask)):
            (tmp_path / directory).mkdir(exist_ok=True)
            Image.fromarray(pixels.numpy()).save(tmp_path / directory / f"{index}.png")
    options = f"--data {tmp_path} --out {tmp_path} --size 16 --steps 50 --batch 4 --device cpu"
    assert segment.main(options.split()) > 0.7
    assert Image.open(tmp_path / "predictions.png").size == (720, 1170)
