"""The benchmarked models and their baselines. All have random weights."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import timm
import torch
import torchvision
import transformers
from torch import nn

from axattn import fuse, models

from ..layers.shapes import GPU_BATCH_MULTIPLIER
from ..result_files import AXATTN_LABEL
from . import research

Models = dict[str, nn.Module]  # axattn's model first, and then its baselines
ModelBuilder = Callable[[], nn.Module]


class Comparison(NamedTuple):
    table: str  # "models", "fuse" or "modules"; see report.py
    build_models: Callable[[], Models]
    input_shape: tuple[int, ...]  # on a CPU
    gpu_batch_multiplier: int = GPU_BATCH_MULTIPLIER
    use_autocast: bool = True  # to bfloat16, on a GPU only


def _to_channels_last(model: Any) -> nn.Module:
    model.register_forward_pre_hook(
        lambda _, inputs: inputs[0].contiguous(memory_format=torch.channels_last)
    )
    return model.to(memory_format=torch.channels_last)


def _make_fused_copy(model: nn.Module) -> nn.Module:
    model = copy.deepcopy(model)
    if not (report := fuse(model)).fused:
        raise RuntimeError(report)
    return model


def _build_classifiers() -> Models:
    return {
        AXATTN_LABEL: models.axial_resnet50s(),
        "ResNet-50": _to_channels_last(torchvision.models.resnet50()),
        "ResNet-50, NCHW": torchvision.models.resnet50(),
        "VGG-16": _to_channels_last(torchvision.models.vgg16()),
        "ViT-B/16": torchvision.models.vit_b_16(),
    }


def build_segformers(class_count: int = 150) -> Models:
    config = transformers.SegformerConfig(num_labels=class_count)
    original = transformers.SegformerForSemanticSegmentation(config)
    return {
        AXATTN_LABEL: models.SegFormer.from_transformers(original),
        "transformers": original,
        "transformers, fused": _make_fused_copy(original),
    }


def _build_backbone() -> Models:
    return {AXATTN_LABEL: models.axial_resnet50s(None, output_stride=16, span=65)}


def _build_transformers_model(name: str) -> nn.Module:
    return getattr(transformers, f"{name}Model")(getattr(transformers, f"{name}Config")())


def _build_triangle_attention() -> nn.Module:
    from transformers.models.esm.modeling_esmfold import EsmFoldTriangleAttention

    return EsmFoldTriangleAttention(128, 32, 4)


def _build_axial_attention() -> nn.Module:
    import axial_attention

    return axial_attention.AxialAttention(128, dim_index=1)


def _compare_fused(
    build_model: ModelBuilder,
    input_shape: tuple[int, ...],
    gpu_batch_multiplier: int = GPU_BATCH_MULTIPLIER,
) -> Comparison:
    """Returns the comparison of a model before and after `fuse`."""

    def build_models() -> Models:
        model = build_model()
        return {AXATTN_LABEL: _make_fused_copy(model), "original": model}

    return Comparison("fuse", build_models, input_shape, gpu_batch_multiplier)


def _compare_timm(
    name: str,
    batch_size: int,
    image_size: int = 224,
    gpu_batch_multiplier: int = GPU_BATCH_MULTIPLIER,
) -> Comparison:
    input_shape = batch_size, 3, image_size, image_size
    return _compare_fused(partial(timm.create_model, name), input_shape, gpu_batch_multiplier)


COMPARISONS = {
    "Axial-ResNet-50S": Comparison(
        "models", _build_classifiers, (8, 3, 224, 224), gpu_batch_multiplier=16
    ),
    "SegFormer-B0": Comparison("models", build_segformers, (2, 3, 512, 512)),
    "Axial-ResNet-50S, span 65": Comparison(
        "models", _build_backbone, (1, 3, 1025, 2049), gpu_batch_multiplier=1
    ),
    "Axial-ResNet-50S as published": _compare_fused(
        lambda: research.convert_to_upstream(models.axial_resnet50s()), (8, 3, 224, 224)
    ),
    "Medical Transformer's layer": _compare_fused(
        lambda: research.DeepLabAttention(16, 16, 8, 64, 1, True, "gated"), (4, 16, 64, 64)
    ),
    "CCNet's layer": _compare_fused(lambda: research.CrissCross(512), (1, 512, 97, 97)),
    "axial-attention's layer": _compare_fused(_build_axial_attention, (4, 128, 64, 64)),
    "timm PVTv2-B0": _compare_timm("pvt_v2_b0", 2, 512),
    "timm PVTv2-B2, linear": _compare_timm("pvt_v2_b2_li", 4),
    "timm Twins-SVT-S": _compare_timm("twins_svt_small", 4),
    "timm Swin-T": _compare_timm("swin_tiny_patch4_window7_224", 4, gpu_batch_multiplier=32),
    "timm BEiT-B": _compare_timm("beit_base_patch16_224", 2, gpu_batch_multiplier=32),
    "timm BoTNet-26T": _compare_timm("botnet26t_256", 4, 256, gpu_batch_multiplier=32),
    "timm SAM-B": _compare_timm("samvit_base_patch16", 1, 512, gpu_batch_multiplier=4),
    "timm ViT-B": _compare_timm("vit_base_patch16_224", 2, gpu_batch_multiplier=32),
    "transformers SegFormer-B0": _compare_fused(
        partial(_build_transformers_model, "Segformer"), (2, 3, 512, 512)
    ),
    "transformers PVTv2-B0": _compare_fused(
        partial(_build_transformers_model, "PvtV2"), (2, 3, 512, 512)
    ),
    "transformers Swin-T": _compare_fused(
        partial(_build_transformers_model, "Swin"), (4, 3, 224, 224), gpu_batch_multiplier=32
    ),
    "transformers SAM-B encoder": _compare_fused(
        partial(_build_transformers_model, "SamVision"), (1, 3, 1024, 1024), gpu_batch_multiplier=2
    ),
    "ESMFold's triangle attention": _compare_fused(
        _build_triangle_attention, (1, 192, 192, 128), gpu_batch_multiplier=4
    ),
    "torchvision Swin-T": _compare_fused(
        torchvision.models.swin_t, (4, 3, 224, 224), gpu_batch_multiplier=32
    ),
}
