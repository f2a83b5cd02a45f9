"""Reads and loads checkpoints for the models' `load_checkpoint` methods."""

import copy
import os
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

Checkpoint = str | os.PathLike[str] | Mapping[str, Any]


def _read_file(path: str | os.PathLike[str]) -> Any:
    if not os.fspath(path).endswith(".safetensors"):
        return torch.load(path, "cpu")
    from safetensors.torch import load_file  # torch 2.11 does not read this format

    return load_file(path)


def read_state_dict(checkpoint: Checkpoint, key: str) -> dict[str, Tensor]:
    """Returns the state dict of `checkpoint`, which a training script can have nested under `key`.

    DistributedDataParallel's "module." prefix is removed from the keys.
    """
    source = checkpoint if isinstance(checkpoint, Mapping) else _read_file(checkpoint)
    state_dict = source.get(key, source) if isinstance(source, Mapping) else source
    if not isinstance(state_dict, Mapping):
        raise ValueError(
            f"checkpoint must hold a state dict, but holds a {type(state_dict).__name__}"
        )
    return {name.removeprefix("module."): tensor for name, tensor in state_dict.items()}


def load_atomically(model: nn.Module, state_dict: Mapping[str, Tensor]) -> None:
    """Loads `state_dict`, or raises `ValueError` and leaves `model` unchanged."""
    previous_state = copy.deepcopy(model.state_dict())
    # A stage's extra state holds one eps, which cannot restore norms with different values.
    previous_eps = {norm: norm.eps for norm in model.modules() if isinstance(norm, nn.LayerNorm)}
    try:
        model.load_state_dict(state_dict)
    except BaseException as error:
        model.load_state_dict(previous_state)
        for norm, eps in previous_eps.items():
            norm.eps = eps
        if not isinstance(error, Exception):
            raise
        raise ValueError(f"checkpoint does not match the model. {error}") from error
