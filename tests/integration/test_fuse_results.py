"""A fused layer gives the original's result: by the kernels, or by a fallback with a reason."""

import copy
import math

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune
from torchvision.models.swin_transformer import ShiftedWindowAttention
from transformers.models.esm.modeling_esmfold import EsmFoldTriangleAttention

from axattn import fuse, record_calls
from tests.support.backends import TRITON
from tests.support.fuse_layers import Attention, build_pair
from tests.support.fuse_models import run_and_record, run_training_step
from tests.support.parity import randomize_parameters

GLOBAL_HISTORY = []


def store_attribute(layer, scores):
    layer.attention_map = scores.detach()
    return scores


def append_to_list(layer, scores):
    layer.history.append(scores.mean(1))
    return scores


def append_to_global_list(layer, scores):
    GLOBAL_HISTORY.append(scores.mean(1))
    return scores


def count_calls(layer, scores):
    layer.call_count += 1
    return scores


def scale_by_length(layer, scores):
    return scores * max(1.0, math.log(scores.shape[-1], 197))


def scale_by_length_tensor(layer, scores):
    return scores * (scores.new_tensor(scores.shape[-1]) / 197).clamp(min=1)


def sharpen_long_sequences(layer, scores):
    return scores.square() if scores.shape[-1] > 1024 else scores


@pytest.mark.parametrize(
    "edit, reason",
    [
        (store_attribute, "stores the result of detach, of shape (2, 2, 11, 11)"),
        (append_to_list, "modifies the layer: history changed from []"),
        (append_to_global_list, "stores the result of mean"),
        (count_calls, "modifies the layer: call_count changed from 0 to 2"),
        (scale_by_length, "depends on the input size: it runs mul(1) at shape (2, 11, 8)"),
        (scale_by_length_tensor, "depends on the input size"),
        (sharpen_long_sequences, "and square() at shape"),
        (lambda layer, scores: scores * layer.head_mask, "in eval mode: output 0 differs by"),
    ],
)
def test_edit_without_effect_on_small_outputs_is_skipped(edit, reason):
    layer = Attention(edit)
    (skipped,) = fuse(layer).skipped
    assert reason in skipped.reason
    assert type(layer) is Attention and layer.history == [] and layer.call_count == 0


class LowRankAdapter(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base, self.in_features = base, base.in_features
        self.update = nn.Linear(base.in_features, base.out_features, dtype=torch.float64)

    weight = property(lambda self: self.base.weight)
    bias = property(lambda self: self.base.bias)

    def forward(self, x):
        return self.base(x) + self.update(x)


def wrap_qkv(layer):
    layer.qkv = LowRankAdapter(layer.qkv)


def assign(path, value):
    def modify(layer):
        *parents, name = path.split(".")
        for parent in parents:
            layer = getattr(layer, parent)
        setattr(layer, name, copy.deepcopy(value))

    return modify


@pytest.mark.parametrize(
    "name, modify, reason",
    [
        ("copy", assign("temperature", 0.5), "temperature changed from 1.0 to 0.5"),
        ("copy", assign("temperature", torch.tensor(2.0)), "temperature changed from 1.0 to <"),
        ("copy", assign("gain", 2.0), "gain changed from 1.0 to 2.0"),
        ("copy", assign("optional_gain", 2.0), "optional_gain changed from None to 2.0"),
        ("copy", assign("config.gain", 2.0), "config.gain changed from 1.0 to 2.0"),
        ("copy", assign("score_bias", nn.Parameter(torch.eye(6))), "score_bias changed from None"),
        ("copy", assign("get_scale", lambda: 2.0), "the method get_scale was replaced"),
        ("copy", assign("attn_drop", nn.Tanh()), "attn_drop changed from"),
        ("copy", assign("norm", nn.Tanh()), "the submodule norm was added"),
        ("SAM", assign("scale", 2.0), "scale changed from 0.5 to 2.0"),
        ("timm", assign("attn_drop", nn.Identity()), "attn_drop changed from"),
        ("timm", assign("softmax.dim", -2), "softmax.dim changed from -1 to -2"),
        ("torchvision", wrap_qkv, "qkv changed from"),
        ("torchvision", lambda layer: layer.shift_size.__setitem__(0, 0), "[1, 1] to [0, 1]"),
        ("torchvision", lambda layer: prune.l1_unstructured(layer.qkv, "weight", 0.5), "a hook"),
        ("BoTNet", assign("pos_embed.forward", lambda q: 0), "pos_embed has a hook or a replaced"),
        ("DeepLab", assign("bn_similarity", nn.Tanh()), "bn_similarity changed from"),
        ("DeepLab", lambda layer: parametrizations.weight_norm(layer.qkv_transform), "qkv_trans"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_change_after_fuse_runs_the_original(name, modify, reason):
    original, fused, x = build_pair(name)
    assert run_and_record(fused, x)[1] == ["cpu"]
    for layer in (original, fused):
        torch.manual_seed(1)
        modify(layer)

    actual, (outcome,) = run_and_record(run_training_step, fused, x)

    torch.testing.assert_close(actual, run_training_step(original, x), rtol=0, atol=0)
    assert reason in outcome


def test_forward_patched_on_the_class_takes_effect(monkeypatch):
    _, fused, x = build_pair("copy")
    monkeypatch.setattr(Attention, "forward", lambda layer, x: x)
    actual, outcomes = run_and_record(fused, x)
    assert actual is x and outcomes == ["the method forward was replaced"]


def test_second_fuse_verifies_a_changed_layer():
    original, fused, x = build_pair("copy")
    for layer in (original, fused):
        torch.manual_seed(1)
        wrap_qkv(layer)
        layer.attn_drop = nn.Identity()
    assert fuse(fused).fused == [""]
    actual, outcomes = run_and_record(run_training_step, fused, x)
    torch.testing.assert_close(actual, run_training_step(original, x))
    assert outcomes == ["cpu"]

    fused.temperature = 0.5
    assert fuse(fused).fused == [] and type(fused) is Attention


def test_change_after_compilation_takes_effect():
    original, fused, x = build_pair("copy")
    torch.compiler.reset()
    compiled = torch.compile(fused, fullgraph=True, backend="eager")
    assert run_and_record(compiled, x)[1] == ["cpu"]
    original.temperature = fused.temperature = 0.5
    torch.testing.assert_close(run_and_record(compiled, x)[0], original(x))


@pytest.mark.parametrize("shift", [[1, 2], [0, 1], [1, 0]], ids=str)
def test_torchvision_mask_is_finite(shift):
    layer = randomize_parameters(ShiftedWindowAttention(8, [2, 3], shift, 2))
    x = 30 * torch.randn(2, 5, 7, 8, dtype=torch.float64, requires_grad=True)
    expected = run_training_step(layer, x)
    fuse(layer)
    actual, outcomes = run_and_record(run_training_step, layer, x)
    torch.testing.assert_close(actual, expected)
    assert outcomes == ["cpu"]


@pytest.mark.parametrize("shift", [[0, 0], [1, 2]], ids=str)
def test_torchvision_output_dropout_has_the_original_mask(shift):
    layer = randomize_parameters(ShiftedWindowAttention(8, [2, 3], shift, 2, dropout=0.5))
    x = torch.randn(2, 5, 7, 8, dtype=torch.float64, requires_grad=True)
    expected = run_training_step(layer, x)
    fuse(layer)
    actual, outcomes = run_and_record(run_training_step, layer, x)
    torch.testing.assert_close(actual, expected)
    assert outcomes == ["cpu"]


@pytest.mark.parametrize("starting", [False, True])
def test_triton_triangle_attention_with_masked_keys(starting):
    layer = randomize_parameters(EsmFoldTriangleAttention(6, 4, 2, starting), TRITON.device)
    x = torch.randn(1, 4, 4, 6, dtype=torch.float64, device=TRITON.device, requires_grad=True)
    mask = x.new_ones(1, 4, 4).triu()
    expected = run_training_step(layer, x, mask)
    fuse(layer)
    with TRITON():
        torch.testing.assert_close(run_training_step(layer, x, mask), expected)


@pytest.mark.parametrize("starting", [False, True])
@pytest.mark.parametrize("fill_value", [0.0, 0.5])
def test_triangle_attention_with_a_fully_masked_sequence_in_float32(starting, fill_value):
    layer = randomize_parameters(EsmFoldTriangleAttention(6, 4, 2, starting)).float()
    x, mask = torch.randn(1, 4, 4, 6, requires_grad=True), torch.ones(1, 4, 4)
    mask.select(1 if starting else 2, 3).fill_(fill_value)
    expected = run_training_step(layer, x, mask)
    fuse(layer)
    actual, (outcome,) = run_and_record(run_training_step, layer, x, mask)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    assert "has a fully masked sequence or a value other than 0 and 1" in outcome


def test_record_names_the_layer_and_omits_the_verification():
    with record_calls() as calls:
        _, fused, x = build_pair("copy")
        fused.float()(x.float())
    (call,) = calls
    assert (call.function, call.backend, call.layer) == ("Attention.forward", None, fused)
    assert call.reason.startswith("SDPA is as fast for the input <torch.float32 tensor of shape")
