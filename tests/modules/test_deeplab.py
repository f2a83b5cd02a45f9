"""AxialDeepLabAttention, compared with upstream golden files and with a dense reference."""

import copy
import math
import pickle

import pytest
import torch
from torch import distributed as dist
from torch import nn
from torch.nn import functional as F

from axattn import AxialDeepLabAttention
from axattn.modules import _pointwise
from tests.support.backends import CPU, CUDA
from tests.support.parity import assert_matches_golden, compute_gradients, randomize_parameters

GOLDEN_OPTIONS = {
    "deeplab_height": dict(dim=6, heads=2, dim_out=12, axis=0, max_distance=6),
    "deeplab_width_stride2": dict(dim=8, heads=2, axis=1, max_distance=5, stride=2),
    "medt_gated": dict(dim=8, heads=4, axis=1, max_distance=5, gated=True),
    "medt_no_position": dict(dim=8, heads=2, axis=0, position="none"),
}
NORMS = "bn_qkv", "bn_similarity", "bn_output"


@pytest.mark.parametrize("mode", ["eval", "train"])
@pytest.mark.parametrize("name", GOLDEN_OPTIONS)
def test_matches_upstream_golden(backend, name, mode):
    if backend.is_emulated and (name, mode) not in (
        ("deeplab_height", "train"),
        ("medt_gated", "eval"),
    ):
        pytest.skip("too slow for the interpreter")
    with backend():
        assert_matches_golden(
            AxialDeepLabAttention(**GOLDEN_OPTIONS[name]), name, mode, backend.device
        )


@pytest.mark.parametrize("mode", ["eval", "train"])
def test_matches_upstream_golden_on_cuda_backend(mode):
    name = "deeplab_width_stride2"
    with CUDA():
        layer = AxialDeepLabAttention(**GOLDEN_OPTIONS[name])
        assert_matches_golden(layer, name, mode, CUDA.device, torch.float32)


def compute_dense_reference(layer, x, mask):
    """Attends along the width with materialized scores, and torch's BatchNorm on valid entries."""

    def normalize(norm, tensor, is_valid):
        values = tensor[is_valid]
        norm_input = values[..., None, None] if norm is layer.bn_similarity else values
        return torch.zeros_like(tensor).index_put((is_valid,), norm(norm_input).view_as(values))

    qkv = F.linear(x.movedim(1, -1), layer.qkv_transform.weight[..., 0])
    qkv = normalize(layer.bn_qkv, qkv, mask)
    head_dim_qk, radius = len(layer.relative) // 4, layer.max_distance
    head_dims = [head_dim_qk, head_dim_qk, 2 * head_dim_qk]
    q, k, v = qkv.unflatten(-1, (layer.heads, -1)).split(head_dims, -1)
    offset = torch.arange(x.shape[-1]) - torch.arange(x.shape[-1])[:, None]
    rel_q, rel_k, rel_v = layer.relative[:, radius - offset.clamp(-radius, radius)].split(head_dims)
    factors = ("bnihc,bnjhc", q, k), ("bnihc,cij", q, rel_q), ("bnjhc,cji", k, rel_k)
    terms = torch.cat([torch.einsum(f"{spec}->bnijh", *pair) for spec, *pair in factors], -1)
    is_attended = mask[..., None] & mask[:, :, None] & (offset.abs() <= (layer.span or 999) // 2)
    scores = normalize(layer.bn_similarity, terms, is_attended).unflatten(-1, (3, -1)).sum(-2)
    p = scores.masked_fill(~is_attended[..., None], -1e300).softmax(3)
    outputs = torch.einsum("bnijh,bnjhc->bnihc", p, v), torch.einsum("bnijh,cij->bnihc", p, rel_v)
    y = normalize(layer.bn_output, torch.stack(outputs, -1).flatten(3), mask)
    return y.unflatten(-1, (-1, 2)).sum(-1).movedim(-1, 1)


def compute_results(layer, function, x, grad_y):
    y = function(x)
    return y, compute_gradients(layer, y, grad_y, x), layer.state_dict()


@pytest.mark.parametrize("eval_norms", [(), NORMS[:1], NORMS[1:2], NORMS[2:], NORMS], ids="+".join)
@pytest.mark.parametrize("span, is_masked", [(None, False), (5, False), (5, True), (99, True)])
@pytest.mark.parametrize("is_folded", [False, True])
def test_spans_masks_and_eval_norms_match_dense_reference(
    monkeypatch, eval_norms, span, is_masked, is_folded
):
    monkeypatch.setattr(_pointwise, "_MIN_POSITIONS_PER_CHANNEL", [0 if is_folded else 999] * 2)
    monkeypatch.setattr(_pointwise, "_MAX_CANCELLATION", math.inf)
    layer = randomize_parameters(
        AxialDeepLabAttention(5, 2, dim_out=8, axis=1, max_distance=3, span=span)
    )
    layer.bn_output.momentum = None
    for name in eval_norms:
        layer.get_submodule(name).eval()
    reference_layer, mask = copy.deepcopy(layer), torch.rand(2, 5, 11) < (0.7 if is_masked else 1)
    x = torch.randn(2, 5, 5, 11).double().requires_grad_()
    grad_y = torch.randn(2, 8, 5, 11).double()

    def apply_layer(x):
        return layer(x.where(mask[:, None], math.nan), mask if is_masked else None)

    with CPU():
        actual = compute_results(layer, apply_layer, x, grad_y)
    expected = compute_results(
        reference_layer, lambda x: compute_dense_reference(reference_layer, x, mask), x, grad_y
    )
    torch.testing.assert_close(actual, expected)


def test_large_qkv_bias_keeps_variance_precision():
    layer, x = AxialDeepLabAttention(16, 2, axis=1), torch.randn(4, 16, 20, 20)
    nn.init.constant_(layer.bn_qkv.bias, 30)
    float64_reference = copy.deepcopy(layer).double()
    layer(x), float64_reference(x.double())
    variances = (module.bn_similarity.running_var.double() for module in (layer, float64_reference))
    torch.testing.assert_close(*variances, rtol=1e-5, atol=0)


def test_masked_padding_does_not_change_pooled_output():
    layer, x = AxialDeepLabAttention(8, 2, axis=0, stride=2), torch.randn(2, 8, 5, 7)
    mask = F.pad(torch.ones(2, 5, 7, dtype=torch.bool), (0, 3, 0, 2))
    padded = layer(F.pad(x, (0, 3, 0, 2), value=math.nan), mask)
    torch.testing.assert_close(padded, F.pad(layer(x), (0, 1, 0, 1)))


def run_sync_batch_norm_rank(rank, directory, layer, x, grad_y):
    dist.init_process_group("gloo", f"file://{directory}/store", rank=rank, world_size=2)
    layer = nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(layer))
    local_slice = slice(rank, 1 + 2 * rank)
    y, gradients, state = compute_results(
        layer, layer, x[local_slice].requires_grad_(), grad_y[local_slice]
    )
    for name in sorted(gradients.keys() - {"x"}):
        gradients[name] = gradients[name].contiguous()
        dist.all_reduce(gradients[name])
    torch.save((y, gradients, state), directory / f"{rank}.pt")
    dist.destroy_process_group()


def test_sync_batch_norm_matches_full_batch(tmp_path):
    layer = randomize_parameters(AxialDeepLabAttention(8, 2, axis=0, span=5))
    x, grad_y = torch.randn(2, 3, 8, 12, 7, dtype=torch.float64)
    torch.multiprocessing.spawn(run_sync_batch_norm_rank, (tmp_path, layer, x, grad_y), 2)
    (y0, rank0_gradients, _), (y1, gradients, state) = (
        torch.load(tmp_path / f"{rank}.pt") for rank in (0, 1)
    )
    gradients["x"] = torch.cat([rank0_gradients["x"], gradients["x"]])
    expected = compute_results(layer, layer, x.requires_grad_(), grad_y)
    torch.testing.assert_close((torch.cat([y0, y1]), gradients, state), expected)


def test_second_derivatives_pass_gradgradcheck(monkeypatch):
    monkeypatch.setattr(_pointwise, "_MIN_POSITIONS_PER_CHANNEL", [0, 0])
    monkeypatch.setattr(_pointwise, "_MAX_CANCELLATION", math.inf)
    layer = randomize_parameters(AxialDeepLabAttention(2, 1, axis=1, max_distance=2))
    x = torch.randn(1, 2, 3, 3, dtype=torch.float64, requires_grad=True)
    with CPU(allow_reference=True):
        assert torch.autograd.gradgradcheck(layer, x, fast_mode=True)


@pytest.mark.parametrize("is_training", [False, True])
def test_compiles_to_one_graph_and_follows_autocast(is_training):
    torch.compiler.reset()
    layer, x = AxialDeepLabAttention(8, 2, axis=0).train(is_training), torch.randn(2, 8, 9, 7)
    reference_layer, grad_y = copy.deepcopy(layer), torch.randn_like(x.requires_grad_())
    expected = compute_results(reference_layer, reference_layer, x, grad_y)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(
        compute_results(layer, compiled, x, grad_y), expected, rtol=1e-4, atol=1e-4
    )
    with torch.autocast("cpu", torch.bfloat16):
        y = layer(x)
    assert y.dtype == torch.bfloat16 and (y - expected[0]).abs().mean() < 0.05
    gradients = compute_gradients(layer, y, y, x)
    assert {gradient.dtype for gradient in gradients.values()} == {torch.float32}


def test_memory_formats_and_copies():
    layer, x = AxialDeepLabAttention(8, 2, axis=0, max_distance=3).eval(), torch.randn(2, 8, 9, 5)
    channels_last_y = layer(x.contiguous(memory_format=torch.channels_last))
    assert layer(x).is_contiguous()
    assert channels_last_y.is_contiguous(memory_format=torch.channels_last)
    larger_layer = AxialDeepLabAttention(8, 2, axis=0, device="meta").to_empty(device="cpu").eval()
    larger_layer.load_state_dict(layer.state_dict())
    for other in (larger_layer, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        torch.testing.assert_close(other(x), channels_last_y)
    assert layer(x[:0]).shape == (0, 8, 9, 5)
    with pytest.raises(RuntimeError, match="size mismatch for relative"):
        layer.load_state_dict(larger_layer.state_dict())


@pytest.mark.parametrize(
    "options, shape, message",
    [
        (dict(dim_out=6), (2, 8, 3, 3), r"dim_out must be a multiple of 2 \* heads, 4"),
        (dict(axis=2), (2, 8, 3, 3), "axis must be from -2 to 1"),
        (
            dict(gated=True, position="none"),
            (2, 8, 3, 3),
            "gated=True requires position='relative'",
        ),
        (dict(), (2, 8, 3), r"x must have shape \(batch, 8, \*grid\) with 2 grid axes"),
        (dict(), (1, 8, 1, 1), "at least 2 values per channel"),
    ],
)
def test_invalid_arguments_raise(options, shape, message):
    with pytest.raises(ValueError, match=message):
        AxialDeepLabAttention(8, 2, **{"axis": 0} | options)(torch.zeros(shape))
