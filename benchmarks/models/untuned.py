"""Each module and model at seeded random sizes that were not used for tuning."""

import copy
import random
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import axattn

from ..layers.baselines import Attention, allow_recompilation, get_baselines
from ..layers.shapes import Group
from ..layers.substitution import substitute_attention
from ..result_files import AXATTN_LABEL
from . import research
from .zoo import Comparison, ModelBuilder, Models, build_segformers


class _Sampler(NamedTuple):
    """The sizes that all kinds of case have, and the generator for the remaining ones."""

    rng: random.Random
    dim: int
    head_count: int
    length_range: tuple[int, int]

    def sample_length(self, exponent: float = 1) -> int:
        return round(self.rng.randint(*self.length_range) ** exponent)

    def sample_grid(self) -> tuple[int, int]:
        return self.sample_length(), self.sample_length()


class _Case(NamedTuple):
    title: str
    build_models: Callable[[], Models]
    sample_shape: tuple[int, ...]  # the input's shape without the batch


class _BaselineLayer(nn.Module):
    """A copy of an axattn module that calls `attention` as its attention function."""

    def __init__(self, layer: nn.Module, group: Group, attention: Attention) -> None:
        super().__init__()
        self.layer, self.group, self.attention = copy.deepcopy(layer), group, attention

    def compile(self, **options: Any) -> None:
        """Compiles only the inner layer, so that the substitution is not traced."""
        self.layer.compile(**options)

    def forward(self, x: Tensor) -> Tensor:
        with substitute_attention(self.group, self.attention):
            return self.layer(x)


def build_with_baselines(group: Group, build_layer: ModelBuilder) -> Models:
    """Returns an axattn module, and copies of it that use eager attention and SDPA."""
    layer, baselines = build_layer(), get_baselines(group, torch.device("cpu"), use_compile=False)
    return {AXATTN_LABEL: layer} | {
        name: _BaselineLayer(layer, group, baselines[name])
        for name in sorted({"eager", "SDPA"} & baselines.keys())
    }


def build_with_compiled(build_models: Callable[[], Models], mode: str | None = None) -> Models:
    """Returns the models, and a copy of each under torch.compile with `mode`."""
    allow_recompilation()
    eager = build_models()
    compiled = {f"{name} compiled": copy.deepcopy(model) for name, model in eager.items()}
    for model in compiled.values():
        model.compile(dynamic=False, mode=mode)
    return eager | compiled


def _build_with_original(build_layer: ModelBuilder, build_original: ModelBuilder) -> Models:
    models = {AXATTN_LABEL: build_layer(), "original": build_original()}
    models[AXATTN_LABEL].load_state_dict(models["original"].state_dict())
    return models


def _sample_axial(sampler: _Sampler) -> _Case:
    rng, dim, head_count, _ = sampler
    axis_count, position = rng.choice([2, 3]), rng.choice(["relative", "none"])
    class_name = f"AxialAttention{axis_count}d"
    build_layer = partial(getattr(axattn, class_name), dim, head_count, position=position)
    grid = [sampler.sample_length(2 / axis_count) for _ in range(axis_count)]
    group: Group = "relative" if position == "relative" else "plain"
    title = f"{class_name}, {position}, {head_count} heads"
    return _Case(title, partial(build_with_baselines, group, build_layer), (dim, *grid))


def _sample_position_bias(sampler: _Sampler) -> _Case:
    rng, dim, head_count, _ = sampler
    position = rng.choice(["bias", "relative"])
    title = f"PositionBiasAttention2d, {position}"
    options: dict[str, Any] = {"position": position}
    if window := rng.choice([None, 4, 6, 8, 12]):
        grid = [window * (length // window + 1) for length in sampler.sample_grid()]
        options |= {"window": window} | ({"shift": window // 2} if position == "bias" else {})
        title += f", window {window}"
    else:
        grid = options["size"] = [sampler.sample_length(0.75) for _ in range(2)]
    build_layer = partial(axattn.PositionBiasAttention2d, dim, head_count, **options)
    build_models = partial(build_with_baselines, "position", build_layer)
    return _Case(f"{title}, {head_count} heads", build_models, (dim, *grid))


def _sample_spatial_reduction(sampler: _Sampler) -> _Case:
    rng, dim, head_count, _ = sampler
    sr_ratio = rng.choice([2, 4, 8])
    build_layer = partial(axattn.SpatialReductionAttention, dim, head_count, sr_ratio=sr_ratio)
    build_models = partial(build_with_baselines, "reduced", build_layer)
    title = f"SpatialReductionAttention, ratio {sr_ratio}, {head_count} heads"
    return _Case(title, build_models, (dim, *sampler.sample_grid()))


def _sample_deeplab(sampler: _Sampler) -> _Case:
    rng, dim, head_count, _ = sampler
    axis, grid = rng.randrange(2), sampler.sample_grid()
    build_models = partial(
        _build_with_original,
        partial(
            axattn.AxialDeepLabAttention, dim, head_count, axis=axis, max_distance=grid[axis] - 1
        ),
        partial(research.DeepLabAttention, dim, dim, head_count, grid[axis], 1, width=axis == 1),
    )
    title = f"AxialDeepLabAttention, axis {axis}, {head_count} heads"
    return _Case(title, build_models, (dim, *grid))


def _sample_criss_cross(sampler: _Sampler) -> _Case:
    build_models = partial(
        _build_with_original,
        partial(axattn.CrissCrossAttention, sampler.dim),
        partial(research.CrissCross, sampler.dim),
    )
    return _Case("CrissCrossAttention", build_models, (sampler.dim, *sampler.sample_grid()))


def _sample_segformer(sampler: _Sampler) -> _Case:
    def build_models() -> Models:
        models = build_segformers(class_count=sampler.dim // 4)
        return {name: models[name] for name in (AXATTN_LABEL, "transformers")}

    height, width = sampler.sample_grid()
    return _Case("SegFormer-B0", build_models, (3, 4 * height + 1, 4 * width))


def _sample_axial_resnet(sampler: _Sampler) -> _Case:
    def build_models() -> Models:
        model = axattn.models.axial_resnet26s()
        return {AXATTN_LABEL: model, "original": research.convert_to_upstream(copy.deepcopy(model))}

    return _Case("Axial-ResNet-26S", build_models, (3, 224, 224))  # the original's only size


_MODULE_SAMPLERS = (
    _sample_axial,
    _sample_position_bias,
    _sample_spatial_reduction,
    _sample_deeplab,
    _sample_criss_cross,
)
_SAMPLERS = *_MODULE_SAMPLERS, _sample_segformer, _sample_axial_resnet


def sample_comparison(seed: int, use_compile: bool) -> tuple[str, Comparison]:
    """Returns a name and a comparison. `use_compile` does not apply to whole models.

    Consecutive seeds cycle through the modules and models, and every second cycle has large inputs.
    """
    rng, (cycle_index, sampler_index) = random.Random(seed), divmod(seed, len(_SAMPLERS))
    sample_case, is_large = _SAMPLERS[sampler_index], cycle_index % 2 == 1
    head_count = rng.choice([2, 4, 8])
    dim = head_count * rng.choice([4, 8, 16, 32])
    sampler = _Sampler(rng, dim, head_count, length_range=(40, 110) if is_large else (9, 24))
    title, build_models, sample_shape = sample_case(sampler)
    if use_compile and sample_case in _MODULE_SAMPLERS:
        build_models = partial(build_with_compiled, build_models)
    batch_size = rng.choice([2, 3]) if is_large else 1
    return f"{seed}. {title}", Comparison("modules", build_models, (batch_size, *sample_shape))
