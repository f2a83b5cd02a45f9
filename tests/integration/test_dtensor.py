"""DTensor inputs with per-rank seeds, modified children and `torch.compile`, on two processes."""

import copy
from functools import partial

import torch
from torch import distributed as dist
from torch import nn
from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh
from torch.nn.utils import prune

from axattn import AxialAttention, AxialDeepLabAttention, axial_attention
from tests.integration.test_distributed import run_rank, to_full_tensor
from tests.support.layers import build_layer, differentiate_layer, make_input
from tests.support.parity import randomize_parameters


def gather_from_ranks(local):
    copies = [torch.empty_like(local.contiguous()) for _ in range(2)]
    dist.all_gather(copies, local.detach().contiguous())
    return copies


def check_replicas_share_dropout(mesh, rank):
    q, x = torch.randn(1, 4, 6, 2, 8), torch.randn(1, 8, 4, 6)
    layer, adapted = AxialAttention(8, 2, dropout=0.5), AxialAttention(8, 2)
    adapted.qkv = nn.Sequential(nn.Dropout(0.5), adapted.qkv)
    compute_attention = partial(axial_attention, axis=0)
    mesh_2d = init_device_mesh("cpu", (2, 1))
    torch.manual_seed(rank)
    for device_mesh, placements in (mesh, [Replicate()]), (mesh_2d, [Replicate(), Shard(2)]):
        distributed_q = distribute_tensor(q, device_mesh, placements)
        output = compute_attention(*[distributed_q] * 3, dropout_p=0.5).to_local()
        assert torch.equal(*gather_from_ranks(output))
        assert not torch.allclose(output, compute_attention(q, q, q))
        for module in (layer, adapted):
            y, gradients = differentiate_layer(
                module, distribute_tensor(x, device_mesh, placements)
            )
            for tensor in (y, *gradients):
                local = tensor.to_local() if hasattr(tensor, "to_local") else tensor
                assert torch.equal(*gather_from_ranks(local))


def check_shards_get_independent_dropout(mesh):
    layer, x = AxialAttention(8, 2, dropout=0.5), torch.randn(1, 8, 6).repeat(2, 1, 1)
    y = layer(distribute_tensor(x, mesh, [Shard(0)])).full_tensor()
    assert not torch.allclose(y[0], y[1])


def assert_sharded_results_match(layer, function, x, mesh):
    actual, gradients = differentiate_layer(layer, distribute_tensor(x, mesh, [Shard(2)]), function)
    assert actual.placements == (Shard(2),)
    torch.testing.assert_close(
        (to_full_tensor(actual), [*map(to_full_tensor, gradients)]), differentiate_layer(layer, x)
    )


def check_children_receive_full_tensors(mesh):
    layer, x, calls = build_layer("AxialAttention2d"), make_input("", 7, 5, batch=1), []
    layer.height.register_forward_hook(lambda *_: calls.append(None))
    layer.height.qkv.register_forward_hook(lambda _module, _inputs, y: y - y.mean((1, 2), True))
    layer.width.proj = nn.Sequential(layer.width.proj, nn.Softmax(1))
    prune.l1_unstructured(layer.width.qkv, "weight", 0.5)
    prune.l1_unstructured(layer.width, "rel_q", 0.5)
    assert_sharded_results_match(layer, layer, x, mesh)
    assert len(calls) == 2  # once with the DTensor and once with the plain tensor


def check_compiles(mesh, rank):
    compile_graph = partial(torch.compile, fullgraph=True, backend="aot_eager")
    layer, x = build_layer("AxialAttention"), make_input("", 6, 4, batch=1)
    assert_sharded_results_match(layer, compile_graph(layer), x, mesh)

    compute_attention = compile_graph(lambda q: axial_attention(q, q, q, axis=0, dropout_p=0.5))
    q = distribute_tensor(torch.randn(1, 4, 6, 2, 8), mesh, [Replicate()]).requires_grad_()
    torch.manual_seed(rank)
    assert torch.equal(*gather_from_ranks(compute_attention(q).to_local()))


def check_sync_batch_norm(rank):
    """Rank 0 has an empty batch. In eval mode, statistics are local, as torch defines."""
    layer, x = randomize_parameters(AxialDeepLabAttention(16, 2, axis=0)), make_input("", 4, 5)
    synchronized = nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(layer))
    synchronized.qkv_transform.register_forward_hook(lambda *_: None)
    local = slice(0, rank * len(x))
    (actual, (actual_grad, *_)) = differentiate_layer(synchronized, x[local])
    (y, (grad, *_)) = differentiate_layer(layer, x)
    torch.testing.assert_close(
        (actual, actual_grad, synchronized.state_dict()),
        (y[local], grad[local], layer.state_dict()),
    )
    for module in (layer.eval(), synchronized.eval()):
        torch.func.replace_all_batch_norm_modules_(module)
    torch.testing.assert_close(synchronized(x[rank:]), layer(x[rank:]))


def run_checks(mesh, rank):
    for check in (
        partial(check_replicas_share_dropout, mesh, rank),
        partial(check_shards_get_independent_dropout, mesh),
        partial(check_children_receive_full_tensors, mesh),
        partial(check_compiles, mesh, rank),
        partial(check_sync_batch_norm, rank),
    ):
        torch.manual_seed(0)
        check()


def test_dtensor_on_two_processes(tmp_path, monkeypatch):
    """One test runs all checks, because starting the processes takes most of the time."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(run_rank, (tmp_path, run_checks), 2)
