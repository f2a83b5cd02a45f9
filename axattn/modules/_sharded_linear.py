"""Projects a `DTensor` that is sharded along its batch or grid dimensions."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ..functional._sharded import run_on_shards, share_seeds
from ._folding import can_fold


def apply_linear_sharded(linear: nn.Module, x: Tensor, compute: Callable[..., Tensor]) -> Tensor:
    """Returns `linear(x)` with the placements of `x`.

    A stock `nn.Linear` runs on each shard, as `compute(x, weight, bias)`. Any other module can mix
    positions, so every rank calls it on the gathered tensor.
    """
    is_stock = can_fold(linear, nn.Linear)
    tensors: dict[str, Any] = {"input": (x, range(x.ndim))}
    tensors |= {name: (parameter, ()) for name, parameter in linear.named_parameters()}

    def project_shard(local: dict[str, Tensor]) -> Tensor:
        return compute(local["input"], local["weight"], local.get("bias"))

    def project_gathered(local: dict[str, Tensor]) -> Tensor:
        gathered = local.pop("input")
        with _synchronize_generators(x):
            return torch.func.functional_call(linear, local, gathered)

    if is_stock:
        return run_on_shards(project_shard, tensors, range(x.ndim - 1))
    return run_on_shards(project_gathered, tensors, ())


@contextmanager
def _synchronize_generators(x: Any) -> Iterator[None]:
    """Gives all ranks one seed, so that dropout inside an adapter is equal on all of them."""
    seed = torch.randint(2**31 - 1, (1,), device=x.device)
    shared_seed = int(share_seeds(seed, x, [None] * x.device_mesh.ndim))
    devices = [] if x.is_cpu else [x.device]
    with torch.random.fork_rng(devices, device_type=x.device.type):
        torch.default_generator.manual_seed(shared_seed)
        if devices:
            torch.get_device_module(x.device).manual_seed(shared_seed)
        yield
