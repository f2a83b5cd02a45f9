"""Axial-ResNet against the upstream logits, and Axial-DeepLab on panoptic labels."""

import json
import math
import zlib

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from axattn import models
from axattn.models import AxialDeepLab, AxialResNet, PanopticOutput, panoptic_loss, panoptic_map
from tests.support.backends import CPU
from tests.support.parity import GOLDEN_DIRECTORY, load_golden


def generate_tensor(key, shape):
    """Regenerates the weight or input named `key`, from which the golden file was computed."""
    noise = torch.tensor(np.random.RandomState(zlib.crc32(key.encode())).standard_normal(shape))
    if key.endswith(("num_batches_tracked", "flatten_index")):
        return torch.zeros(shape, dtype=torch.long)
    if key.endswith("running_var"):
        return 1 + 0.1 * noise.abs()
    if len(shape) == 1:
        return 0.1 * noise + 0.6 * key.endswith("weight")
    return noise if key == "x" else noise / math.sqrt(math.prod(shape[1:]))


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    shapes = json.loads(str(np.load(GOLDEN_DIRECTORY / "axial_resnet26s.npz")["shapes"]))
    path = tmp_path_factory.mktemp("original") / "model.pth"
    state = {f"module.{key}": generate_tensor(key, shape) for key, shape in shapes.items()}
    torch.save({"net": state, "epoch": 1}, path)
    return path


@pytest.mark.parametrize("mode", ["eval", "train"])
def test_logits_match_upstream_golden(checkpoint, mode):
    model = models.axial_resnet26s(dtype=torch.float64).train(mode == "train")
    model.load_checkpoint(checkpoint)
    with CPU(), torch.no_grad():
        y = model(generate_tensor("x", (2, 3, 224, 224)))
    torch.testing.assert_close(y, load_golden("axial_resnet26s", mode)["/y"], rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize(
    "size, count",
    [("26s", 5_944_936), ("50s", 11_586_216), ("50m", 25_179_400), ("50l", 43_973_480)],
)
def test_published_parameter_counts(size, count):
    model = getattr(models, f"axial_resnet{size}")(device="meta")
    assert sum(parameter.numel() for parameter in model.parameters()) == count


@pytest.mark.parametrize("stride, span, last_shape", [(32, None, (3, 4)), (16, 65, (5, 7))])
def test_backbone_loads_classifier_checkpoint_and_supports_any_size(
    checkpoint, stride, span, last_shape
):
    backbone = models.axial_resnet26s(None, output_stride=stride, span=span)
    backbone.load_checkpoint(checkpoint)
    feature_maps = backbone(torch.randn(1, 3, 65, 99))
    assert [y.shape[1:] for y in feature_maps] == [
        (128, 17, 25),
        (256, 9, 13),
        (512, 5, 7),
        (1024, *last_shape),
    ]
    feature_maps[-1].square().mean().backward()
    assert all(parameter.grad.isfinite().all() for parameter in backbone.parameters())


def test_mismatched_checkpoint_leaves_model_unchanged(checkpoint):
    model = models.axial_resnet26s(10)
    initial_state = {key: tensor.clone() for key, tensor in model.state_dict().items()}
    with pytest.raises(ValueError, match=r"size mismatch for fc\.weight"):
        model.load_checkpoint(checkpoint)
    torch.testing.assert_close(model.state_dict(), initial_state)


def make_labels():
    """Returns two panoptic maps with stuff class 0 and thing classes 1 and 2.

    The first two instances are adjacent.
    """
    classes, instances = torch.zeros(2, 2, 40, 48, dtype=torch.long)
    boxes = (0, 1, 4, 4), (0, 1, 4, 20), (0, 2, 22, 28), (1, 2, 20, 6), (1, 1, 6, 26)
    for instance_id, (sample_index, class_id, top, left) in enumerate(boxes, 1):
        box = sample_index, slice(top, top + 16), slice(left, left + 16)
        classes[box], instances[box] = class_id, instance_id
    return classes, instances


def compute_min_iou(prediction, classes, instances):
    """Returns the lowest IoU of a true instance with its best prediction of the same class."""

    def compute_best_iou(instance_id):
        in_instance = instances == instance_id
        sample_index, class_id = in_instance.nonzero()[0, 0], classes[in_instance][0]
        predicted_classes, predicted_instances = (labels[sample_index] for labels in prediction)
        target = in_instance[sample_index]
        candidates = [
            (predicted_instances == predicted_id) & (predicted_classes == class_id)
            for predicted_id in range(1, 9)
        ]
        return max((mask & target).sum() / (mask | target).sum() for mask in candidates)

    return min(map(compute_best_iou, instances.unique()[1:]))


def test_panoptic_map_uses_majority_class_and_handles_no_centers():
    logits = F.one_hot(torch.tensor([[[0, 1, 1, 2, 2, 2, 2, 0]]] * 2)).movedim(-1, 1).float()
    centers = torch.tensor([[[0, 0.5, 0.9, 0, 0, 0.8, 0, 0.05]], [[0.0] * 8]])
    offsets = torch.zeros(2, 2, 1, 8)
    offsets[0, 1, 0, 6] = -4
    classes, instances = panoptic_map(PanopticOutput(logits, centers, offsets), [1, 2], window=3)
    assert instances[:, 0].tolist() == [[0, 1, 1, 1, 2, 2, 1, 0], [0] * 8]
    assert classes[:, 0].tolist() == [[0, 1, 1, 1, 2, 2, 1, 0], [0, 1, 1, 2, 2, 2, 2, 0]]


def test_axial_deeplab_fits_panoptic_labels():
    classes, instances = make_labels()
    x = F.one_hot(classes).movedim(-1, 1) + 0.3 * torch.randn(2, 3, 40, 48)
    backbone = AxialResNet((1, 1, 1, 1), 1 / 8, None, output_stride=16, span=9)
    model = AxialDeepLab(3, backbone, width=32)
    optimizer = torch.optim.Adam(model.parameters(), 1e-2, foreach=True)
    with CPU():
        for _ in range(80):
            optimizer.zero_grad()
            panoptic_loss(model(x), classes, instances, sigma=3, weights=(1, 20, 0.1)).backward()
            optimizer.step()
        prediction = panoptic_map(model.eval()(x), [1, 2], threshold=0.3)
    assert compute_min_iou(prediction, classes, instances) > 0.8
    assert prediction[1].amax((1, 2)).tolist() == [3, 2]


@pytest.mark.parametrize(
    "make_model, message",
    [
        (lambda: models.axial_resnet26s(output_stride=8), "output_stride must be one of"),
        (lambda: AxialResNet((1,) * 4, 0.3), "scale must be a multiple of 1/8"),
        (lambda: AxialDeepLab(3, AxialResNet((1,) * 4, 0.125)), "num_classes=None"),
    ],
)
def test_invalid_arguments_raise(make_model, message):
    with pytest.raises(ValueError, match=message):
        make_model()
