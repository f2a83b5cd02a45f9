"""Two gloo processes give the results of one."""

import copy
import itertools
import warnings
from datetime import timedelta
from functools import partial

import pytest
import torch
from torch import distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh

from axattn import axial_attention
from axattn.testing import ReferenceChecker, run_forward_backward
from axattn.testing.cases import ALL_INPUTS, Case
from tests.support.backends import CPU
from tests.support.layers import LAYERS, build_layer, make_input


def run_rank(rank, store_directory, check):
    torch.set_num_threads(1)
    options = dict(rank=rank, world_size=2, timeout=timedelta(seconds=120))
    dist.init_process_group("gloo", f"file://{store_directory}/store", **options)
    with CPU(allow_reference=True):
        check(init_device_mesh("cpu", (2,)), rank)
    dist.destroy_process_group()


def to_full_tensor(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


class CpuDistributedDataParallel(nn.parallel.DistributedDataParallel):
    def _passing_sync_batchnorm_handle(self, module):
        """DDP accepts a SyncBatchNorm only on a GPU, but axattn's layers also run it on a CPU."""


def check_data_parallel(mesh, rank):
    warnings.filterwarnings("error", "Grad strides")
    for name, strategy, is_channels_last in itertools.product(
        LAYERS, ("DDP", "FSDP"), (False, True)
    ):
        layer, x = build_layer(name), make_input(name, 5, 7, batch=4)
        x = x.movedim(1, -1).contiguous().movedim(-1, 1) if is_channels_last else x
        replica = nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(layer))
        if strategy == "DDP":
            parallel_model = CpuDistributedDataParallel(replica)
        else:
            gates = {parameter for parameter in replica.parameters() if parameter.ndim == 0}
            parallel_model = fully_shard(replica, mesh=mesh, ignored_params=gates)
        for _ in range(2):  # DDP reports an unused parameter in the second iteration
            layer(x).square().mean().backward()
            parallel_model(x.chunk(2)[rank]).square().mean().backward()
        for key, tensor in replica.named_parameters():
            if tensor.requires_grad:
                torch.testing.assert_close(
                    to_full_tensor(tensor.grad), layer.get_parameter(key).grad
                )
        torch.testing.assert_close([*replica.buffers()], [*layer.buffers()])


def check_sharded_function(mesh, rank):
    def compute_attention(placement, mesh, **arguments):
        torch.manual_seed(1)
        if mesh is None:
            return axial_attention(**arguments, dropout_p=0.2)
        for name in "qkv":
            replicated = torch.distributed.tensor.DTensor.from_local(arguments[name], mesh)
            arguments[name] = replicated.redistribute(mesh, [placement])
        out = axial_attention(**arguments, dropout_p=0.2)
        assert out.placements == (placement,)
        return out.full_tensor()

    for grid, axis in ((7, 5), 0), ((7, 5), 1), ((9,), 0), ((3, 1, 2), 0):
        arguments, grad_out = Case(
            grid=grid,
            axis=axis,
            batch_size=1,
            head_count=3,
            optional_inputs=ALL_INPUTS,
            dtype=torch.float64,
        ).build()
        checker = ReferenceChecker(arguments, grad_out, partial(compute_attention, None, None))
        for placement in (Replicate(), *map(Shard, range(len(grid) + 3))):
            checker.check(
                run_forward_backward(
                    partial(compute_attention, placement, mesh), arguments, grad_out
                )
            )


def check_sharded_layer(mesh, rank):
    for name, dim in itertools.product(("AxialAttention2d", "AxialAttention3d"), (2, 3)):
        layer, x = build_layer(name), make_input(name, 7, 5, batch=1).requires_grad_()
        reference_layer, mask = copy.deepcopy(layer), torch.rand(x[:, 0].shape) < 0.8
        expected = reference_layer(x, mask)
        expected.square().sum().backward()
        sharded_x = distribute_tensor(x.detach(), mesh, [Shard(dim)]).requires_grad_()
        y = layer(sharded_x, mask)
        assert y.placements == (Shard(dim),)
        y.square().sum().backward()
        torch.testing.assert_close(
            [
                to_full_tensor(y),
                to_full_tensor(sharded_x.grad),
                *(tensor.grad for tensor in layer.parameters()),
            ],
            [expected, x.grad, *(tensor.grad for tensor in reference_layer.parameters())],
        )


@pytest.mark.parametrize(
    "check", [check_data_parallel, check_sharded_function, check_sharded_layer]
)
def test_two_processes_match_one(check, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(run_rank, (tmp_path, check), 2)
