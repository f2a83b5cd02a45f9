"""The automatic choice of a GPU backend, and the first-use check of its kernels.

Without a GPU, CPU tensors take the GPU's path to the host build and to Triton's interpreter.
"""

import json
import warnings
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from axattn import axial_attention, backends, record_calls, use_backend
from axattn._core import launch_plan
from axattn.backends import cuda, selection, triton, verification
from axattn.backends.verification import verdicts
from axattn.testing import ReferenceChecker, run_forward_backward
from axattn.testing.cases import RELATIVE, Case
from benchmarks.layers.tasks import make_photograph_task
from tests.support import cuda_on_host
from tests.support.backends import CUDA

DEVICE = torch.device(CUDA.device)
CASE = Case(grid=(7,), batch_size=1, head_count=1, optional_inputs=RELATIVE)
pytestmark = pytest.mark.filterwarnings("error:axattn")


def simulate_new_process():
    launch_plan.clear_plan_cache()
    verdicts._verdicts.clear()
    backends._warning_keys.clear()
    selection._rejected_forwards.clear()


@pytest.fixture(autouse=True)
def checks(monkeypatch, tmp_path):
    """Starts without verdicts, and returns a spy on the function that runs a check."""
    monkeypatch.setenv("AXATTN_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(
        verification, "find_mismatch", spy := mock.Mock(wraps=verification.find_mismatch)
    )
    if CUDA.is_emulated:
        monkeypatch.setitem(backends.DEFAULT_BACKENDS, "cpu", backends.AUTO)
        monkeypatch.setattr(verification, "get_gpu_name", lambda device: "Emulated GPU")
    simulate_new_process()
    with cuda_on_host.patch_backend() if CUDA.is_emulated else nullcontext():
        yield spy
    simulate_new_process()


def run_and_check(case=CASE, function=axial_attention):
    """Compares a forward and backward pass with the reference, and returns its record."""
    arguments, grad_out = case.build(DEVICE)
    with record_calls() as calls:
        results = run_forward_backward(function, arguments, grad_out)
    ReferenceChecker(arguments, grad_out).check(results)
    return calls[-1]


def corrupt_kernel(monkeypatch, backend, direction, name, applies_to=lambda config: True):
    """Makes one result of the backend's forward or backward kernels 25% too large."""
    launch = getattr(backend, direction)

    def launch_and_corrupt(builder, options, config):
        launch(builder, options, config)
        if applies_to(config):
            builder.run(torch.Tensor.mul_, builder.tensors[name], 1.25)

    monkeypatch.setattr(backend, direction, launch_and_corrupt)


def test_photograph_runs_on_checked_cuda_kernels(checks):
    task = make_photograph_task(
        "relative", DEVICE, torch.float32, stride=40 if CUDA.is_emulated else 4
    )
    layer = task.wrap_attention(axial_attention)
    with record_calls() as calls:
        results = run_forward_backward(layer, task.arguments, task.grad_out)

    ReferenceChecker(task.arguments, task.grad_out, layer).check(results)
    assert [(c.backend, c.backward_backend, c.reason) for c in calls] == [
        ("cuda", "cuda", None)
    ] * 2
    assert calls[0].kernels == ("attention_fwd_kernel",)
    assert calls[0].backward_kernels == (
        "attention_bwd_kernel",
        "reduce_splits_kernel",
        "reduce_parameter_grads_kernel",
    )
    assert checks.call_count == 4  # two axes, forward and backward


@pytest.mark.parametrize(
    "changes, backend, reason",
    [
        ({"head_dim_qk": 8, "head_dim_v": 32, "dtype": torch.bfloat16}, "cuda", None),
        ({"optional_inputs": ("rel_k", "mask"), "span": 3}, "cuda", None),
        ({"head_dim_qk": 9}, "triton", None),
        ({"optional_inputs": ()}, "triton", None),
        (
            {"optional_inputs": (*RELATIVE, "bias")},
            "triton",
            'backend "cuda": it does not support the table or bias argument',
        ),
    ],
)
def test_default_backend(changes, backend, reason):
    call = run_and_check(Case(**vars(CASE) | changes))
    assert (call.backend, call.backward_backend, call.reason) == (backend, backend, reason)


def test_triton_runs_a_call_that_exceeds_the_shared_memory(monkeypatch):
    monkeypatch.setattr(cuda._cuda, "get_shared_memory_limit", lambda gpu: 48 * 1024)
    call = run_and_check()
    assert call.backend == "triton" and "the GPU has 49152" in call.reason


def test_old_driver_disables_only_the_cuda_backend(monkeypatch):
    monkeypatch.setattr(cuda._cuda, "get_driver_version", lambda: 12080)
    with pytest.warns(RuntimeWarning, match="driver supports CUDA 12.8") as caught:
        assert run_and_check().backend == "triton"
    assert len(caught) == 1


def test_cuda_runs_without_triton(monkeypatch):
    monkeypatch.setattr(triton, "_INSTALLED", False)
    assert run_and_check().backend == "cuda"


def test_wrong_forward_kernel_is_replaced_and_stays_rejected(monkeypatch, checks):
    corrupt_kernel(monkeypatch, cuda, "plan_forward", "out")
    with pytest.warns(
        RuntimeWarning, match=r'backend "cuda" with .* tolerance in out by'
    ) as caught:
        first_call, second_call = run_and_check(), run_and_check()
    assert len(caught) == 1
    assert (first_call.backend, first_call.backward_backend) == ("triton", "triton")
    assert second_call == first_call

    simulate_new_process()
    checks.reset_mock()
    with pytest.warns(RuntimeWarning, match=r"delete .*\.json to check again"):
        assert run_and_check().backend == "triton"
    assert not checks.called


@pytest.mark.parametrize("gradient", ["grad_k", "grad_rel_v"])
def test_wrong_backward_kernel_is_replaced(monkeypatch, gradient):
    corrupt_kernel(monkeypatch, cuda, "plan_backward", gradient)
    with pytest.warns(RuntimeWarning, match=f"tolerance in {gradient} by"):
        calls = [
            run_and_check(Case(**vars(CASE) | {"seed": seed, "dtype": torch.bfloat16}))
            for seed in (0, 1)
        ]
    for call in calls:
        assert (call.backend, call.backward_backend) == ("cuda", "triton")
        assert call.backward_kernels[0] == "attention_fwd_kernel"  # It recomputes softmax_stats.


def test_wrong_triton_config_is_replaced_by_the_next(monkeypatch):
    corrupt_kernel(
        monkeypatch,
        triton,
        "plan_backward",
        "grad_q",
        lambda config: config.tile_table_entry.backward.block_n == 32,
    )
    with pytest.warns(RuntimeWarning, match="backward tile 32x32.* tolerance in grad_q by"):
        call = run_and_check(Case(grid=(30,), batch_size=1, head_count=1))
    assert (call.backend, call.backward_backend) == ("triton", "triton")


def test_resource_error_takes_the_next_config(monkeypatch, tmp_path):
    from triton import OutOfResources

    launch = triton.plan_forward

    def launch_if_small(builder, options, config):
        if config.tiles.fwd.block_n > 16:
            raise OutOfResources(246784, 232448, "shared memory")
        launch(builder, options, config)

    monkeypatch.setattr(triton, "plan_forward", launch_if_small)
    with pytest.warns(RuntimeWarning, match="shared memory, Required: 246784"):
        assert (
            run_and_check(Case(grid=(30,), batch_size=1, head_count=1)).backward_backend == "triton"
        )
    assert any("246784" in path.read_text() for path in tmp_path.rglob("*.json"))


def test_reference_runs_if_all_kernels_fail(monkeypatch, tmp_path):
    for backend in (cuda, triton):
        monkeypatch.setattr(backend, "plan_forward", mock.Mock(side_effect=OSError("disk is full")))
    with pytest.warns(RuntimeWarning, match="disk is full") as caught:
        calls = [run_and_check(Case(**vars(CASE) | {"seed": seed})) for seed in (0, 1)]
    assert "falls back to the slow reference" in str(caught[-1].message)
    assert [(c.backend, c.backward_backend, c.kernels) for c in calls] == [
        ("reference", "reference", ())
    ] * 2
    assert not list(tmp_path.rglob("*.json"))  # The next process tries again.


def test_forced_backend_raises_if_its_kernel_is_wrong(monkeypatch):
    corrupt_kernel(monkeypatch, cuda, "plan_forward", "out")
    with use_backend("cuda"), pytest.raises(RuntimeError, match=r"no usable kernel.* in out by"):
        run_and_check()


def test_out_of_memory_is_raised_and_is_no_verdict(monkeypatch):
    with (
        mock.patch.object(cuda, "plan_forward", side_effect=torch.OutOfMemoryError),
        pytest.raises(torch.OutOfMemoryError),
    ):
        run_and_check()
    assert run_and_check().backend == "cuda"


def test_verdict_covers_other_sizes_but_not_another_gpu_or_compiler(monkeypatch, checks):
    def count_checks(seqlen):
        simulate_new_process()
        checks.reset_mock()
        run_and_check(Case(**vars(CASE) | {"grid": (seqlen,)}))
        return checks.call_count

    assert (count_checks(7), count_checks(7), count_checks(11)) == (2, 0, 0)
    monkeypatch.setattr(verification, "get_gpu_name", lambda device: "Another GPU")
    assert count_checks(7) == 2
    monkeypatch.setattr(cuda, "get_compiler_id", lambda: "another compiler")
    assert count_checks(7) == 2


def test_corrupt_verdict_file_is_replaced(tmp_path, checks):
    run_and_check()
    paths = list(tmp_path.rglob("*.json"))
    for path, content in zip(paths, ["", "[]"], strict=True):
        path.write_text(content)
    simulate_new_process()
    run_and_check()
    assert checks.call_count == 4
    assert [json.loads(path.read_text())["failure"] for path in paths] == [None, None]


def test_unwritable_home_directory(monkeypatch, tmp_path, checks):
    (tmp_path / ".cache").touch()  # Unlike missing permissions, this also stops root.
    monkeypatch.delenv("AXATTN_CACHE_DIR")
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    for _ in range(2):
        launch_plan.clear_plan_cache()
        assert run_and_check().backend == "cuda"
    assert checks.call_count == 2


def test_check_leaves_the_caller_state_unchanged(checks):
    arguments, grad_out = CASE.build(DEVICE)
    inputs = {name: t.detach().clone() for name, t in arguments.items() if torch.is_tensor(t)}
    generators = [torch, torch.get_device_module(DEVICE)][: 1 + (DEVICE.type == "cuda")]
    random_states = [generator.get_rng_state() for generator in generators]

    def count_flops():
        with FlopCounterMode(display=False) as counter:
            run_forward_backward(axial_attention, arguments, grad_out)
        return counter.get_total_flops()

    assert count_flops() == count_flops() and checks.call_count == 2
    torch.testing.assert_close({name: arguments[name] for name in inputs}, inputs, rtol=0, atol=0)
    torch.testing.assert_close(
        [generator.get_rng_state() for generator in generators], random_states
    )


@pytest.mark.parametrize(
    "wrap",
    [
        lambda f: torch.compile(f, fullgraph=True, backend="aot_eager"),
        lambda f: lambda **arguments: checkpoint(f, use_reentrant=False, **arguments),
    ],
    ids=["compile", "checkpoint"],
)
def test_wrong_kernel_is_replaced_under(monkeypatch, wrap):
    corrupt_kernel(monkeypatch, cuda, "plan_backward", "grad_q")
    with pytest.warns(RuntimeWarning, match="tolerance in grad_q by"):
        assert run_and_check(function=wrap(axial_attention)).backend == "cuda"


def test_check_runs_under_inference_mode_and_autocast(checks):
    arguments, _ = CASE.build(DEVICE)
    with (
        torch.inference_mode(),
        torch.autocast(DEVICE.type, torch.bfloat16),
        record_calls() as calls,
    ):
        axial_attention(**arguments)
    assert (calls[0].backend, calls[0].reason, checks.call_count) == ("cuda", None, 1)


def test_capture_without_warm_up_defers_the_check(checks):
    capturing = mock.patch.object(verification, "is_capturing", lambda device: True)
    with capturing, pytest.warns(RuntimeWarning, match="before capturing"):
        assert run_and_check().backend == "cuda"
    assert checks.call_count == 0
    run_and_check()
    assert checks.call_count == 2

    simulate_new_process()
    with capturing, warnings.catch_warnings(action="error"):
        assert run_and_check().backend == "cuda"
