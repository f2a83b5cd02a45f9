"""Small models of other libraries, and helpers for the tests of fuse."""

import axial_attention
import timm
import torch
import torchvision
import transformers
from timm.layers.bottleneck_attn import BottleneckAttn
from timm.models import pvt_v2, twins, vision_transformer_sam
from torch.utils._pytree import tree_leaves
from transformers.models.esm.modeling_esmfold import EsmFoldTriangleAttention

from axattn import record_calls, use_backend

TWO_STAGES = dict(depths=(1, 1), sr_ratios=(2, 1), num_encoder_blocks=2, hidden_sizes=(8, 16))
TWO_STAGES |= dict(
    num_attention_heads=(1, 2), patch_sizes=(7, 3), strides=(4, 2), mlp_ratios=(2, 2)
)
SMALL_VIT = dict(embed_dim=16, depth=2, num_heads=2, patch_size=8, img_size=(40, 56))
SMALL_PVT = dict(depths=(1, 1), embed_dims=(8, 16), num_heads=(1, 2), sr_ratios=(2, 1))
SMALL_SWIN = dict(embed_dim=8, depths=(2, 2), num_heads=(1, 2), window_size=3)
SMALL_SAM = dict(
    hidden_size=16, num_attention_heads=2, num_hidden_layers=2, mlp_dim=8, patch_size=8
)
SMALL_SAM |= dict(image_size=40, window_size=3, global_attn_indexes=[1], output_channels=4)
IMAGE_SHAPE = 2, 3, 40, 56


def build_transformers_model(name, **options):
    config = getattr(transformers, f"{name}Config")(**options)
    return getattr(transformers, f"{name}Model")(config)


def build_torchvision_swin():
    return torchvision.models.SwinTransformer([4, 4], 8, [2, 2], [1, 2], [3, 4], num_classes=5)


# Each entry has a model builder, the input shape and the number of attention layers.
MODELS = {
    "axial-attention": (lambda: axial_attention.AxialAttention(6, heads=2), (2, 3, 5, 6), 2),
    "axial-attention 3d": (
        lambda: axial_attention.AxialAttention(6, 3, 2, dim_index=2, sum_axial_out=False),
        (2, 3, 6, 4, 5),
        3,
    ),
    "timm PVTv2": (lambda: pvt_v2.PyramidVisionTransformerV2(**SMALL_PVT), IMAGE_SHAPE, 2),
    "timm linear": (
        lambda: pvt_v2.PyramidVisionTransformerV2(linear=True, **SMALL_PVT),
        IMAGE_SHAPE,
        2,
    ),
    "timm Twins": (
        lambda: twins.Twins(**SMALL_PVT | dict(depths=(2, 2)), wss=(3, 3), mlp_ratios=(2, 2)),
        IMAGE_SHAPE,
        4,
    ),
    "timm Swin": (lambda: timm.models.SwinTransformer((40, 56), **SMALL_SWIN), IMAGE_SHAPE, 4),
    "timm BEiT": (lambda: timm.models.Beit(use_rel_pos_bias=True, **SMALL_VIT), IMAGE_SHAPE, 2),
    "timm BoTNet": (lambda: BottleneckAttn(3, 16, (4, 6), 2, 2, 4), (2, 3, 4, 6), 1),
    "timm SAM": (
        lambda: vision_transformer_sam.VisionTransformerSAM(
            **SMALL_VIT, use_rel_pos=True, window_size=3, global_attn_indexes=(1,), neck_chans=4
        ),
        IMAGE_SHAPE,
        2,
    ),
    "timm ViT": (lambda: timm.models.VisionTransformer(qk_norm=True, **SMALL_VIT), IMAGE_SHAPE, 2),
    "SegFormer": (lambda: build_transformers_model("Segformer", **TWO_STAGES), IMAGE_SHAPE, 2),
    "PVTv2": (lambda: build_transformers_model("PvtV2", **TWO_STAGES), IMAGE_SHAPE, 2),
    "linear": (
        lambda: build_transformers_model("PvtV2", linear_attention=True, **TWO_STAGES),
        IMAGE_SHAPE,
        2,
    ),
    "Swin": (lambda: build_transformers_model("Swin", **SMALL_SWIN), IMAGE_SHAPE, 4),
    "SAM": (lambda: build_transformers_model("SamVision", **SMALL_SAM), (1, 3, 40, 40), 2),
    "triangle": (lambda: EsmFoldTriangleAttention(6, 4, 2), (2, 5, 5, 6), 1),
    "torchvision Swin": (build_torchvision_swin, IMAGE_SHAPE, 4),
}


def run_training_step(model, x, *arguments):
    """Returns the first output, and the gradients of `x` and of the parameters."""
    torch.manual_seed(0)
    y = tree_leaves(model(x, *arguments))[0]
    leaves = [x, *model.parameters()]
    return y, torch.autograd.grad(y, leaves, torch.randn(y.shape).to(y), materialize_grads=True)


def run_and_record(function, *arguments, **options):
    """Returns the result, and for each attention call its backend or its fallback reason.

    The forced backend keeps small layers from preferring SDPA.
    """
    with use_backend("cpu"), record_calls() as calls:
        result = function(*arguments, **options)
    return result, [call.backend or call.reason for call in calls]
