"""The logic of `make gpu` and `make kernels`, on the CPU and at tiny sizes."""

import json
import os
import sys
import time
from contextlib import suppress
from pathlib import Path

import pytest
import torch

from axattn._triton.tile_table import TileConfig
from benchmarks.compile_report.disassembly import ResourceUsage
from benchmarks.compile_report.kernel_report import KernelReport
from benchmarks.gpu import __main__ as command
from benchmarks.gpu import jobs, sweep
from benchmarks.gpu.commands import Command, run_command
from benchmarks.gpu.suite import BenchmarkSuite
from benchmarks.gpu.workers import DeviceLost, Worker
from benchmarks.layers.roofline import PeakThroughput
from benchmarks.layers.shapes import AxialShape
from benchmarks.layers.tasks import make_axial_task


def run_python(tmp_path, code, timeout_seconds=300):
    python_command = Command((sys.executable, "-c", code), tmp_path / "log", {})
    return run_command(python_command, time.monotonic() + timeout_seconds)


def test_outcome_has_the_status_and_the_last_line_of_its_own_command(tmp_path):
    outcomes = [run_python(tmp_path, code) for code in ("exit('an error')", "")]
    assert [(outcome.result, outcome.detail) for outcome in outcomes] == [
        ("FAILED", "an error"),
        ("passed", ""),
    ]


def test_timeout_terminates_the_command_and_its_children(tmp_path):
    code = "import subprocess as s; p = s.Popen(['sleep', '900']); print(p.pid); p.wait()"
    assert run_python(tmp_path, code, timeout_seconds=7).result == "timeout"
    child = Path("/proc", (tmp_path / "log").read_text().split()[0], "cmdline")
    deadline = time.monotonic() + 60
    with suppress(FileNotFoundError, ProcessLookupError):
        while child.read_bytes():  # a killed process takes a moment to end
            assert time.monotonic() < deadline


def test_worker_restarts_after_a_timeout_and_clears_its_jobs():
    worker, deadline = Worker(), time.monotonic() + 300
    first_process_id = worker.call(deadline, os.getpid)
    worker.prepared_jobs.add("job")
    with pytest.raises(TimeoutError):
        worker.call(time.monotonic(), time.sleep, 900)
    assert not worker.prepared_jobs
    assert worker.call(deadline, os.getpid) != first_process_id
    worker.stop()


def test_jobs_are_retried_without_the_baseline_that_crashed(tmp_path, monkeypatch):
    def call_in_this_process(worker, deadline, function, *arguments):
        try:
            return function(*arguments)
        except DeviceLost:
            worker.stop()
            raise

    def prepare_job(job, device, compile_baselines, excluded):
        if job == "model b" and "Flex" not in excluded:
            raise DeviceLost("Flex")
        if job == "model c":
            raise ValueError("wrong output")

    header = {"hardware": "GPU", "dtype": "bfloat16"}
    monkeypatch.setattr(Worker, "call", call_in_this_process)
    monkeypatch.setattr(jobs, "list_jobs", lambda *_: ["model a", "model b", "model c"])
    monkeypatch.setattr(jobs, "prepare_job", prepare_job)
    monkeypatch.setattr(jobs, "describe_machine", lambda device: (header, PeakThroughput(1, 1, 1)))
    monkeypatch.setattr(jobs, "time_job", lambda job, peak_throughput: {"job": job})
    suite, deadline = BenchmarkSuite(tmp_path, torch.device("cpu"), False), time.monotonic() + 300
    suite.workers = [Worker()]
    suite.prepare_jobs(["bench"], "", deadline)
    assert suite.get_unprepared_jobs() == suite.jobs
    suite.time_jobs(deadline)

    results = json.loads((tmp_path / "gpu-bfloat16-models.json").read_text())
    assert results["rows"] == {"a": {"job": "model a"}, "b": {"job": "model b"}}
    assert results["failures"] == {"c": "prepare_job: ValueError('wrong output')"}


def test_default_parts_cover_layers_modules_and_models():
    job_names = "\n".join(jobs.list_jobs(command.DEFAULT_PARTS, ""))
    for name in (
        "relative photograph",
        "SAM-B global",
        "(512), float32",
        "reduce-overhead",
        "Swin-T",
    ):
        assert name in job_names


def test_benchmarks_run_after_a_failed_part(tmp_path, monkeypatch):
    failing_command = Command(("no-such-tool",), tmp_path / "memcheck.log", {})
    monkeypatch.setattr(command, "get_commands", lambda *_: {"memcheck": failing_command})
    monkeypatch.setattr(command, "ONE_THREAD", {})
    options = "--parts", "memcheck", "bench", "--device", "cpu", "--match", "ResNet stage 4"
    assert command.main([*options, "--no-compile", "--out", str(tmp_path)]) == 1

    *_, memcheck, bench = (tmp_path / "summary.md").read_text().splitlines()
    assert "FAILED" in memcheck and "no-such-tool" in memcheck
    assert "passed" in bench and "1 layers and models, 0 failures" in bench
    results = json.loads(next(tmp_path.glob("*.json")).read_text())
    assert results["peak_throughput"]["bytes_per_second"] > 0
    assert results["rows"][0]["forward_backward"]["ms"].keys() == {"axattn", "eager"}


def test_the_sweep_finds_the_fastest_tile_that_is_right(tmp_path, monkeypatch):
    def task(device, dtype):
        return make_axial_task(AxialShape("small", "plain", 1, (1, 20), 1, 1, 8, 8), device, dtype)

    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    times, right = iter([4.0, 1.0, 2.0]), iter([True] * 4 + [False] * 4 + [True] * 4)
    others = [TileConfig(16, 16, 1, 1), TileConfig(16, 32, 1, 1)]
    monkeypatch.setattr(sweep, "get_layer_tasks", lambda include_all: {"small": task})
    monkeypatch.setattr(sweep, "generate_tile_shapes", lambda *_: others)
    monkeypatch.setattr(sweep, "generate_refinements", lambda kind: [])
    monkeypatch.setattr(sweep, "measure_device_seconds", lambda *_: next(times) / 1e6)
    monkeypatch.setattr(sweep, "_is_close", lambda *_: next(right))
    line = sweep.search_tile(device, tmp_path / "report", ("small", "fwd"))
    assert line == "small, fwd: 4 to 2 us with (16, 32, 1, 1, 0, 0, 0)\n"
    assert (tmp_path / "report").read_text().count("WRONG") == 1


@pytest.mark.parametrize(
    "name, dtype, spill_bytes, loop_spill_count, shared_kib, violation",
    [
        ("cuda attend_backward", "float16", 8, 0, 1, "spills"),
        ("triton attention_fwd_kernel", "float32", 8, 9, 1, ""),
        ("triton attention_bwd_fused_kernel", "bfloat16", 8, 3, 1, ""),
        ("triton attention_bwd_fused_kernel", "bfloat16", 8, 4, 1, "spills"),
        ("triton attention_fwd_kernel", "float32", 0, 0, 100, "shared memory"),
        ("cuda attend_backward", "bfloat16", 0, 0, 100, "shared memory"),
        ("cuda attend_backward", "float32", 0, 0, 100, ""),
    ],
)
def test_compile_report_violations(
    name, dtype, spill_bytes, loop_spill_count, shared_kib, violation
):
    usage = ResourceUsage(
        register_count=255,
        spill_bytes=spill_bytes,
        max_load_bits=128,
        matmul_instruction="HMMA",
        loop_instruction_count=100,
        loop_spill_count=loop_spill_count,
    )
    report = KernelReport(
        target="sm_86" if shared_kib == 100 else "sm_80",
        name=name,
        case=dtype,
        tile="",
        usage=usage,
        shared_bytes=shared_kib * 1024,
        scores_per_iteration=8,
    )
    assert report.get_violation() == violation
