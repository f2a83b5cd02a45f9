"""fuse, on the real libraries' models and on reimplementations of research code."""

import copy
import pickle
import subprocess
import sys

import pytest
import skimage.data
import timm
import torch
from huggingface_hub import constants as hub
from PIL import Image
from timm.models import pvt_v2
from torch import nn
from torch.utils._pytree import tree_leaves

from axattn import SpatialReductionAttention, fuse, unfuse
from axattn.fusing import swap
from benchmarks.models.research import CrissCross, DeepLabAttention
from tests.support.backends import CPU, count_passes
from tests.support.fuse_models import (
    IMAGE_SHAPE,
    MODELS,
    SMALL_SAM,
    SMALL_SWIN,
    TWO_STAGES,
    build_torchvision_swin,
    build_transformers_model,
    run_and_record,
    run_training_step,
)
from tests.support.parity import assert_matches_golden, compute_gradients, randomize_parameters

IMAGENET_CATS = range(281, 286)


@pytest.mark.parametrize("name", MODELS)
def test_outputs_and_gradients_match_the_original(name):
    make_model, shape, layer_count = MODELS[name]
    model = randomize_parameters(make_model())
    x = torch.randn(shape, dtype=torch.float64, requires_grad=True)
    expected = run_training_step(model, x)
    report = fuse(model)
    assert (len(report.fused), report.skipped) == (layer_count, [])
    with CPU() as calls:
        torch.testing.assert_close(run_training_step(model, x), expected)
    assert count_passes(calls) == 2 * layer_count


@pytest.mark.parametrize("mode", ["eval", "train"])
@pytest.mark.parametrize(
    "name, make_layer",
    [
        ("deeplab_height", lambda: DeepLabAttention(6, 12, 2, 7, 1, False)),
        ("deeplab_width_stride2", lambda: DeepLabAttention(8, 8, 2, 6, 2, True)),
        ("medt_gated", lambda: DeepLabAttention(8, 8, 4, 6, 1, True, "gated")),
        ("medt_no_position", lambda: DeepLabAttention(8, 8, 2, 5, 1, False, "no position")),
        ("criss_cross", lambda: CrissCross(16)),
    ],
)
def test_research_layers_match_upstream_golden(name, make_layer, mode):
    layer = make_layer()
    assert_matches_golden(layer, name, mode)
    assert fuse(layer).fused == [""]
    with CPU():
        assert_matches_golden(layer, name, mode)


class CopiedSegFormer(pvt_v2.Attention):
    """Takes H and W as separate arguments and has no `sr` at ratio 1, like the upstream layer."""

    def __init__(self, ratio):
        super().__init__(8, 2, ratio)
        self.scale, self.fused_attn = 0.7, False

    def forward(self, x, H, W, halve=False):
        return super().forward(x, (H, W)) / (1 + halve)


def test_copied_segformer_falls_back_for_an_added_argument():
    layer, x = randomize_parameters(CopiedSegFormer(2)), torch.randn(2, 24, 8, dtype=torch.float64)
    expected = layer(x, 4, 6)
    assert fuse(layer).fused == [""]
    with CPU() as calls:
        torch.testing.assert_close(layer(x, W=6, H=4), expected)
        torch.testing.assert_close(layer(x, 4, 6, True), expected / 2)
    assert count_passes(calls) == 1


@pytest.mark.parametrize(
    "name", ["swin_tiny_patch4_window7_224.ms_in1k", "vit_base_patch16_224.augreg2_in21k_ft_in1k"]
)
def test_pretrained_model_matches_on_a_photograph(name, monkeypatch):
    # The hub's HTTP client overflows on a timeout of more than 2**31 ms.
    monkeypatch.setattr(hub, "HF_HUB_ETAG_TIMEOUT", min(hub.HF_HUB_ETAG_TIMEOUT, 600))
    try:
        model = timm.create_model(name, pretrained=True).eval()
    except OSError:
        pytest.skip(f"{name} cannot be downloaded")
    preprocess = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    x = preprocess(Image.fromarray(skimage.data.chelsea()))[None].requires_grad_()
    expected = run_training_step(model, x)
    assert len(fuse(model).fused) == 12
    with CPU() as calls:
        logits, gradients = run_training_step(model, x)
    assert count_passes(calls) == 24 and int(logits.argmax()) in IMAGENET_CATS
    for actual, reference in zip((logits, *gradients), tree_leaves(expected), strict=True):
        assert (actual - reference).norm() <= 1e-4 * reference.norm()


class Edited(DeepLabAttention):
    def __init__(self, edit):
        super().__init__(4, 4, 1, 5, 1, True)
        nn.init.zeros_(self.relative)
        self.edit = edit

    def forward(self, x):
        if self.edit == "index":
            self.flatten_index = self.flatten_index.sort().values
        y = super().forward(x)
        if self.edit == "gradient":
            return (y + y.detach()) / 2
        return nn.functional.dropout(y, 0.1, self.training and self.edit == "dropout")


@pytest.mark.parametrize(
    "edit, reason",
    [
        ("index", "in eval mode: output 0 differs by"),
        ("dropout", "in training mode: output 0 differs by"),
        ("gradient", "in eval mode: input gradient differs by"),
    ],
)
def test_edited_layer_is_skipped(edit, reason):
    model = nn.Sequential(Edited(edit), nn.MultiheadAttention(4, 1), SpatialReductionAttention(8))
    report = fuse(model)
    assert report.fused == [] and type(model[0]) is Edited
    assert [skipped.name for skipped in report.skipped] == ["0", "1"]
    assert reason in report.skipped[0].reason
    assert "skipped 1 of *: there is no adapter for MultiheadAttention" in str(report)


def test_fuse_has_no_side_effects_and_unfuse_restores_the_class():
    model = nn.Sequential(DeepLabAttention(4, 4, 1, 5, 1, True)).eval()
    hook_calls = []
    model[0].register_forward_hook(lambda *_: hook_calls.append(1))
    parameters, state = [*map(id, model.parameters())], copy.deepcopy(model.state_dict())
    random_state = torch.get_rng_state()
    with torch.inference_mode():
        assert fuse(model) == fuse(model) == (["0"], [])
    assert (
        torch.equal(torch.get_rng_state(), random_state)
        and not hook_calls
        and not model[0].training
    )
    assert [*map(id, model.parameters())] == parameters and model[0].relative.grad is None
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    unfuse(model)
    assert type(model[0]) is DeepLabAttention


def test_fused_model_can_be_copied_cast_and_compiled():
    model, x = build_torchvision_swin().eval(), torch.randn(IMAGE_SHAPE, dtype=torch.float64)
    expected = copy.deepcopy(model).double()(x)
    fuse(model)
    torch.compiler.reset()
    model = pickle.loads(pickle.dumps(copy.deepcopy(model))).double()
    assert sum(map(swap.is_fused, model.modules())) == 4
    for variant in (model, torch.compile(model, fullgraph=True, backend="eager")):
        with CPU() as calls:
            torch.testing.assert_close(variant(x), expected)
        assert count_passes(calls) == 4


def test_unsupported_calls_fall_back_to_the_original():
    model = build_transformers_model("PvtV2", **TWO_STAGES).eval()
    x, hook_calls = torch.randn(IMAGE_SHAPE), []
    fuse(model)
    output, outcomes = run_and_record(model, x, output_attentions=True)
    assert tree_leaves(output.attentions)[0].shape == (2, 1, 140, 35)
    assert outcomes == ["the argument output_attentions=True is not supported"] * 2

    first_attention = model.encoder.layers[0].blocks[0].attention
    first_attention.attn_drop.register_forward_hook(lambda *call: hook_calls.append(call[2].shape))
    assert run_and_record(model, x)[1] == ["attn_drop has a hook or a replaced forward", "cpu"]
    assert hook_calls == [(2, 1, 140, 35)]


@pytest.mark.parametrize(
    "name, options, reason",
    [
        ("Segformer", TWO_STAGES, "attn_implementation must be 'sdpa', got 'eager'"),
        ("SamVision", SMALL_SAM, "in eval mode: output 1 is returned only by the layer"),
    ],
)
def test_layers_that_always_return_probabilities_are_skipped(name, options, reason):
    report = fuse(build_transformers_model(name, attn_implementation="eager", **options))
    assert (
        not report.fused and [reason in skipped.reason for skipped in report.skipped] == [True] * 2
    )


def test_autocast_output_is_close_and_gradients_are_finite():
    model, x = timm.models.SwinTransformer((40, 56), **SMALL_SWIN).eval(), torch.randn(IMAGE_SHAPE)
    expected = model(x.requires_grad_())
    fuse(model)
    with CPU(), torch.autocast("cpu", torch.bfloat16):
        y = model(x)
    assert (y - expected).abs().max() < 0.05 * expected.abs().max()
    assert all(t.isfinite().all() for t in compute_gradients(model, y, y, x).values())


def test_importing_axattn_imports_no_model_library():
    code = "import axattn, sys; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"timm", "transformers", "torchvision", "axial_attention", "matplotlib"} & {*modules}
