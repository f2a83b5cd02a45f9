"""Computes and plots the attention weights of one pixel, in image coordinates.

The weights of one query are the gradient of its output with respect to the values. The kernels
therefore compute them for every kind of layer, and no score matrix is materialized.
"""

import inspect
import math
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from ._core import checks
from ._core.problem import Operands, Options
from ._ops import capture_problems, run_attention
from .modules._reduction import average_per_key
from .modules.axial import AxialAttention, AxialAttention2d, AxialAttention3d
from .modules.criss_cross import CrissCrossAttention
from .modules.deeplab import AxialDeepLabAttention
from .modules.position_bias import PositionBiasAttention2d
from .modules.spatial_reduction import SpatialReductionAttention

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_LAYER_TYPES = (
    AxialAttention,
    AxialDeepLabAttention,
    CrissCrossAttention,
    PositionBiasAttention2d,
    SpatialReductionAttention,
)


def attention_maps(
    model: nn.Module, x: Tensor, pixel: Sequence[int], **options: Any
) -> dict[str, Tensor]:
    """Returns the attention weights of one query pixel, for each axattn layer in `model`.

    It runs `model(x, **options)` in eval mode, and leaves `model` unchanged.

    Args:
        model: An axattn module, or a model that contains some and takes `(B, C, *grid)`.
        pixel: The query's index on each grid axis of `x`. A layer at a lower resolution uses the
            position that covers it, and each weight is divided evenly among the pixels it covers.

    Returns:
        `(B, heads, *grid)` for each layer, keyed by its name in `model.named_modules()`. A head's
        weights sum to 1 minus the weights of class tokens. A layer that runs twice reports its last
        call.
    """
    layers = {
        name: module for name, module in model.named_modules() if isinstance(module, _LAYER_TYPES)
    }
    if not layers:
        raise ValueError(
            f"model must contain an axattn attention layer, but {type(model).__name__} has none"
        )
    checks.check_tensor("x", x, checks.FLOAT_DTYPES)
    input_grid = tuple(x.shape[2:])
    if isinstance(model, (*_LAYER_TYPES, AxialAttention2d, AxialAttention3d)):
        input_grid = _get_grid(next(iter(layers.values())), {"x": x, **options})
    pixel = checks.check_per_axis(
        "pixel", checks.check_sequence("pixel", pixel), len(input_grid), minimum=0
    )
    if any(index >= length for index, length in zip(pixel, input_grid, strict=True)):
        raise ValueError(f"pixel must lie within x's grid, {input_grid}, but is {pixel}")

    maps: dict[str, Tensor] = {}
    calls: list[tuple[Operands, Options]] = []

    def record_weights(name: str, layer: Any, args: Any, kwargs: Any, _: Any) -> None:
        arguments = inspect.signature(layer.forward).bind(*args, **kwargs).arguments
        grid = _get_grid(layer, arguments)
        query_index = [
            index * length // input_length
            for index, length, input_length in zip(pixel, grid, input_grid, strict=True)
        ]
        with capture_problems(None), torch.enable_grad():
            weights = _get_layer_weights(layer, calls, grid, query_index, arguments.get("mask"))
            maps[name] = _upsample_weights(weights, input_grid)

    with (
        ExitStack() as stack,
        torch.inference_mode(False),
        torch.no_grad(),
        capture_problems(calls),
    ):
        for name, layer in layers.items():
            stack.enter_context(layer.register_forward_pre_hook(lambda *_: calls.clear()))
            stack.enter_context(
                layer.register_forward_hook(partial(record_weights, name), with_kwargs=True)
            )
        for module in model.modules():
            stack.callback(setattr, module, "training", module.training)
        model.eval()(x, **options)
    return maps


def _get_grid(layer: Any, arguments: dict[str, Any]) -> tuple[int, ...]:
    if arguments.get("H") is not None:
        return arguments["H"], arguments["W"]
    return tuple(arguments.get("grid") or arguments["x"].movedim(layer.channel_dim, 1).shape[2:])


def _get_layer_weights(
    layer: Any,
    calls: list[tuple[Operands, Options]],
    grid: tuple[int, ...],
    query_index: list[int],
    mask: Tensor | None,
) -> Tensor:
    """Returns the weights of one query, `(batch, heads, *grid)`, from the layer's captured calls.

    Several calls share one softmax, as in criss-cross attention.
    """
    calls = [call for call in calls if call[1].output_mode != "score_stats"]
    first_inputs, batch_size = calls[0][0], len(calls[0][0].k)
    if isinstance(layer, AxialDeepLabAttention) and first_inputs.k.ndim == 4:
        # The scores were materialized, with one sample per sequence.
        batch_size //= grid[1 - layer.axis]
        if layer.axis == 0:
            return _compute_weights(
                layer, calls, batch_size, grid[::-1], query_index[::-1], mask
            ).mT
    return _compute_weights(layer, calls, batch_size, grid, query_index, mask)


def _compute_weights(
    layer: Any,
    calls: list[tuple[Operands, Options]],
    batch_size: int,
    grid: tuple[int, ...],
    query_index: list[int],
    mask: Tensor | None,
) -> Tensor:
    """Computes `_get_layer_weights` for calls whose tokens are in the row-major order of `grid`."""
    first_inputs = calls[0][0]
    dummy_values = first_inputs.k.new_zeros(batch_size, *grid, layer.heads, requires_grad=True)
    values, prefix = dummy_values, getattr(layer, "prefix", 0)
    if isinstance(layer, SpatialReductionAttention):
        mask = None if mask is None else mask.reshape(len(mask), *grid)
        values = average_per_key(dummy_values, mask, layer.sr_ratio, layer.pool)
    values = nn.functional.pad(values.flatten(1, -2), (0, 0, prefix, 0))
    v = values.view(*first_inputs.k.shape[:-1], 1)

    def select_query(tensor: Tensor) -> Tensor:
        tokens = tensor.reshape(batch_size, prefix + math.prod(grid), layer.heads)[:, prefix:]
        return tokens.unflatten(1, grid)[(slice(None), *query_index)]

    results = []
    for inputs, options in calls:
        inputs = Operands._make(None if tensor is None else tensor.detach() for tensor in inputs)
        outputs = run_attention(
            inputs._replace(v=v, rel_v=None, dropout_seeds=None),
            options._replace(dropout_threshold=0, output_mode="return_lse"),
        )
        results.append([select_query(tensor) for tensor in outputs if tensor is not None])
    outs, lse = (torch.stack(parts) for parts in zip(*results, strict=True))
    mixture_weights = lse.detach().clamp(min=torch.finfo(lse.dtype).min).softmax(0)
    return torch.autograd.grad((outs * mixture_weights).sum(), dummy_values)[0].movedim(-1, 1)


def _upsample_weights(weights: Tensor, input_grid: tuple[int, ...]) -> Tensor:
    """Upsamples `weights` to `input_grid` by nearest neighbor, and preserves their sum."""
    for dim, length in enumerate(input_grid, 2):
        source_indices = torch.arange(length, device=weights.device) * weights.shape[dim] // length
        fractions = 1 / source_indices.bincount()[source_indices].to(weights.dtype)
        weights = (weights.movedim(dim, -1)[..., source_indices] * fractions).movedim(-1, dim)
    return weights


def plot_attention(
    image: Tensor, maps: dict[str, Tensor], pixel: Sequence[int], figure: Any = None
) -> "Figure":
    """Plots `maps` over `image`, with a row per layer and a column per head. It needs matplotlib.

    Args:
        image: `(3, H, W)` or `(1, H, W)`, in any value range.
        maps: The result of `attention_maps`. The first sample is shown.
        pixel: The query pixel, which is marked with a cross.
        figure: The figure or subfigure to draw in. The default is a new figure.
    """
    from matplotlib.figure import Figure

    if (
        not maps
        or image.ndim != 3
        or any(weights.shape[2:] != image.shape[1:] for weights in maps.values())
    ):
        raise checks.make_shape_error(
            "image", image, "(channels, H, W), with the H and W of the maps"
        )
    grayscale = image.float().mean(0).numpy(force=True)
    head_count = max(weights.shape[1] for weights in maps.values())
    row_height = 0.2 + 2 * len(grayscale) / grayscale.shape[1]
    figure = figure or Figure((2 * head_count, row_height * len(maps)), layout="constrained")
    rows = figure.subplots(len(maps), head_count, squeeze=False)
    # Without dilation, a line that is one pixel wide would be invisible in a large image.
    dilation_size = 2 * math.ceil(max(grayscale.shape) / 200) - 1
    for row, (name, weights) in zip(rows, maps.items(), strict=True):
        dilated = nn.functional.max_pool2d(
            weights[0].float().cpu(), dilation_size, 1, dilation_size // 2
        )
        for axes in row:
            axes.set_axis_off()
        for head_index, (axes, heatmap) in enumerate(zip(row, dilated, strict=False)):
            intensity = (heatmap / heatmap.max().clamp(min=1e-30)).numpy(force=True)
            axes.imshow(grayscale, cmap="gray", vmax=1.5 * grayscale.max() - 0.5 * grayscale.min())
            axes.imshow(
                intensity, cmap="plasma", vmin=0, alpha=(intensity > 0) * (0.4 + 0.6 * intensity)
            )
            axes.plot(pixel[1], pixel[0], "+", color="cyan")
            axes.set_title(f"{name} head {head_index}".strip(), fontsize=7)
    return figure
