"""Fused layers run the kernels in ordinary training: with dropout, and under a trainer."""

import pytest
import timm
import torch
import torchvision
import transformers
from timm.models import pvt_v2, twins, vision_transformer_sam
from torch import nn

from axattn import fuse
from axattn._core.problem import RNG_RANGE
from axattn._ops import capture_problems
from tests.support.fuse_layers import Attention
from tests.support.fuse_models import (
    IMAGE_SHAPE,
    SMALL_PVT,
    SMALL_SAM,
    SMALL_SWIN,
    SMALL_VIT,
    TWO_STAGES,
    build_transformers_model,
    run_and_record,
    run_training_step,
)
from tests.support.parity import randomize_parameters

TIMM_DROPOUT, TRANSFORMERS_DROPOUT = (
    dict(attn_drop_rate=0.25),
    dict(attention_probs_dropout_prob=0.25),
)
MODELS_WITH_DROPOUT = {
    "timm PVTv2": lambda: pvt_v2.PyramidVisionTransformerV2(**SMALL_PVT, **TIMM_DROPOUT),
    "timm Twins": lambda: twins.Twins(
        **SMALL_PVT | dict(depths=(2, 1)), wss=(3, 3), **TIMM_DROPOUT
    ),
    "timm Swin": lambda: timm.models.SwinTransformer((40, 56), **SMALL_SWIN, **TIMM_DROPOUT),
    "timm BEiT": lambda: timm.models.Beit(use_rel_pos_bias=True, **SMALL_VIT, **TIMM_DROPOUT),
    "timm SAM": lambda: vision_transformer_sam.VisionTransformerSAM(
        **SMALL_VIT, use_rel_pos=True, window_size=3, neck_chans=4, **TIMM_DROPOUT
    ),
    "timm ViT": lambda: timm.models.VisionTransformer(**SMALL_VIT, **TIMM_DROPOUT),
    "SegFormer": lambda: build_transformers_model(
        "Segformer", **TWO_STAGES, **TRANSFORMERS_DROPOUT
    ),
    "PVTv2": lambda: build_transformers_model("PvtV2", **TWO_STAGES, **TRANSFORMERS_DROPOUT),
    "Swin": lambda: build_transformers_model("Swin", **SMALL_SWIN, **TRANSFORMERS_DROPOUT),
    "torchvision Swin": lambda: torchvision.models.SwinTransformer(
        [4, 4], 8, [2], [2], [3, 4], attention_dropout=0.25
    ),
}


@pytest.mark.parametrize("name", MODELS_WITH_DROPOUT)
def test_kernels_apply_attention_dropout_in_training_only(name):
    model, x = MODELS_WITH_DROPOUT[name](), torch.randn(IMAGE_SHAPE)
    report = fuse(model)
    assert report.fused and not report.skipped
    for is_training, probability in ((True, 0.25), (False, 0.0)):
        with capture_problems(operator_calls := []):
            _, outcomes = run_and_record(model.train(is_training), x)
        assert outcomes == ["cpu"] * len(report.fused)
        assert {options.dropout_threshold / RNG_RANGE for _, options in operator_calls} == {
            probability
        }


def test_dropout_has_the_distribution_of_the_original():
    layer = randomize_parameters(Attention())
    layer.attn_drop.p = 0.25
    x = torch.randn(1, 6, 8, dtype=torch.float64).expand(4000, -1, -1)
    expected_std, expected_mean = torch.std_mean(layer(x), 0)
    fuse(layer)
    actual, outcomes = run_and_record(layer, x)
    std, mean = torch.std_mean(actual, 0)
    assert outcomes == ["cpu"]
    assert ((mean - expected_mean).abs() < 5 * expected_std * (2 / len(x)) ** 0.5).all()
    torch.testing.assert_close(std, expected_std, rtol=0.1, atol=0)


def test_dropout_that_the_original_never_applies_is_not_applied():
    model = randomize_parameters(
        build_transformers_model("SamVision", attention_dropout=0.5, **SMALL_SAM)
    )
    x = torch.randn(1, 3, 40, 40, dtype=torch.float64, requires_grad=True)
    expected = run_training_step(model, x)
    fuse(model)
    actual, outcomes = run_and_record(run_training_step, model, x)
    torch.testing.assert_close(actual, expected)
    assert outcomes == ["cpu"] * 2


@pytest.mark.parametrize(
    "edit, dropout, reason",
    [
        (lambda layer, scores: layer.attn_drop(scores), nn.Dropout(0.5), "training mode: output 0"),
        (None, nn.Dropout2d(0.5), "attn_drop must be a plain nn.Dropout or nn.Identity"),
        (None, nn.Dropout(1.0), "attn_drop must have a probability below 1, got 1.0"),
    ],
)
def test_other_kind_of_dropout_is_skipped(edit, dropout, reason):
    layer = Attention(edit)
    layer.attn_drop = dropout
    (skipped,) = fuse(layer).skipped
    assert reason in skipped.reason


def test_dropout_enabled_in_an_eval_layer_runs_the_original():
    layer, x = Attention(), torch.randn(2, 6, 8, requires_grad=True)
    layer.eval().attn_drop = nn.Dropout(0.5)
    expected = run_training_step(layer, x)
    fuse(layer)
    actual, outcomes = run_and_record(run_training_step, layer, x)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    assert outcomes == ["attn_drop.training=True differs from training=False"]


@pytest.mark.parametrize(
    "name, options, layer_count", [("Segformer", TWO_STAGES, 2), ("Swin", SMALL_SWIN, 4)]
)
def test_arguments_of_the_transformers_trainer(name, options, layer_count):
    config = getattr(transformers, f"{name}Config")(**options)
    model = getattr(transformers, f"{name}ForImageClassification")(config).eval()
    x, labels = torch.randn(IMAGE_SHAPE), torch.tensor([0, 1])
    inputs = dict(pixel_values=x, labels=labels, num_items_in_batch=torch.tensor(2))
    expected = model(**inputs).loss
    fuse(model)
    model.config.use_cache = False  # as the trainer does
    output, outcomes = run_and_record(model, **inputs)
    torch.testing.assert_close(output.loss, expected)
    assert outcomes == ["cpu"] * layer_count
