"""Reads a layer's dropout of the attention probabilities, so that the kernels can apply it."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from ..modules._folding import can_fold
from .reasons import format_value

_SDPA_DROPOUT_INDEX = 4  # of `dropout_p` among the positional arguments


def get_dropout_arguments(layer: nn.Module, name: str | None) -> dict[str, float] | str:
    """Returns the keyword arguments for an adapter's forward, or why the kernels cannot be used.

    Args:
        name: The attribute of `layer` that holds the dropout module or probability, if any.
    """
    if name is None:
        return {}
    probability = getattr(layer, name)
    if isinstance(dropout := probability, nn.Module):
        if not can_fold(dropout, nn.Dropout, nn.Identity):
            return f"{name} must be a plain nn.Dropout or nn.Identity, got {type(dropout).__name__}"
        probability = dropout.p if isinstance(dropout, nn.Dropout) else 0.0
        # Some layers call the module, and others read `p` and their own `training` flag.
        if dropout.training != layer.training and probability > 0:
            return f"{name}.training={dropout.training} differs from training={layer.training}"
    if not layer.training:
        return {"dropout_p": 0.0}
    if probability >= 1:
        return f"{name} must have a probability below 1, got {format_value(probability)}"
    return {"dropout_p": probability}


class SkipAttentionDropout(TorchFunctionMode):
    """Disables the dropout of attention probabilities, and appends each skipped `p` to a list.

    The kernels generate a different mask from PyTorch, so verification runs without this dropout.
    """

    def __init__(self, skipped_probabilities: list[float]) -> None:
        super().__init__()
        self.skipped_probabilities = skipped_probabilities

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        args, kwargs, probability = list(args), dict(kwargs or {}), 0.0
        if function is F.dropout and kwargs["training"] and _is_softmax_output(args[0]):
            probability, kwargs["training"] = kwargs["p"], False
        elif function is F.scaled_dot_product_attention and len(args) > _SDPA_DROPOUT_INDEX:
            probability, args[_SDPA_DROPOUT_INDEX] = args[_SDPA_DROPOUT_INDEX], 0.0
        elif function is F.scaled_dot_product_attention:
            probability = kwargs.pop("dropout_p", 0.0)
        if probability:
            self.skipped_probabilities.append(probability)
        return function(*args, **kwargs)


def _is_softmax_output(tensor: Tensor) -> bool:
    return bool((tensor >= 0).all()) and torch.allclose(tensor.sum(-1), tensor.new_ones(()))
