"""The benchmarks' logic, at tiny sizes. Nothing here asserts a time."""

import itertools
import json
import time
from unittest import mock

import pytest
import torch

from axattn import axial_attention
from benchmarks import __main__ as command
from benchmarks import inference, overhead
from benchmarks.contention import ContentionMonitor
from benchmarks.layers import report, runner, tasks
from benchmarks.layers.baselines import run_axial_sdpa, run_einsum_attention
from benchmarks.layers.roofline import PeakThroughput, compute_attention_workload
from benchmarks.layers.shapes import AxialShape, PositionShape, ReductionShape
from benchmarks.layers.tasks import make_photograph_task, make_position_task, make_reduction_task
from benchmarks.models import __main__ as models_command
from benchmarks.models import report as models_report
from benchmarks.models import untuned
from benchmarks.models.runner import ModelBenchmark
from benchmarks.models.zoo import Comparison
from benchmarks.timing import measure_peak_bytes, time_interleaved

CPU = torch.device("cpu")
PEAK_THROUGHPUT = PeakThroughput(
    flops_per_second=1e9, bytes_per_second=1e9, exponentials_per_second=1e6
)
TINY_SHAPES = [
    AxialShape(f"tiny {axis}", group, 2, (3, 5, 4), axis, 2, 4, 4, "NCHW" if axis == 1 else "NHWC")
    for group in ("relative", "plain", "bias")
    for axis in range(3)
]


def measure_task(task):
    return runner.LayerBenchmark(task, compile_baselines=False).measure(PEAK_THROUGHPUT, seconds=0)


@pytest.fixture(autouse=True)
def contention(monkeypatch):
    """Mocks the contention monitor, which would detect the other test processes."""
    monkeypatch.setattr(ContentionMonitor, "get_contention", stub := mock.Mock(return_value=None))
    return stub


@pytest.fixture
def run_command(tmp_path, monkeypatch):
    """Returns a function that runs the command, and returns its exit status and its results."""
    monkeypatch.setattr(tasks, "AXIAL_SHAPES", TINY_SHAPES)
    monkeypatch.setattr(command, "measure_peak_throughput", lambda device, dtype: PEAK_THROUGHPUT)

    def run_command(match, *arguments):
        options = f"--device cpu --match {match} --seconds 0 --no-compile --out".split()
        status = command.main([*options, str(tmp_path), *arguments])
        (path,) = tmp_path.glob("*.json")
        return status, json.loads(path.read_text())

    return run_command


def test_inference_is_compared_with_onnx_runtime(tmp_path, monkeypatch):
    monkeypatch.setattr(tasks, "AXIAL_SHAPES", TINY_SHAPES)
    assert inference.main(["--match=relative tiny 1", "--seconds=0", f"--out={tmp_path}"]) == 0
    (row,) = json.loads(next(tmp_path.glob("*.json")).read_text())["rows"].values()
    assert "baseline" in row["axattn"] and row["baselines"].keys() == {"eager"}


def test_command_writes_results_and_plot(run_command, tmp_path, capsys):
    status, results = run_command("tiny")
    assert status == 0
    assert next(tmp_path.glob("*.png")).read_bytes().startswith(b"\x89PNG")
    assert results["versions"].keys() >= {"axattn", "torch"}
    assert [row["name"] for row in results["rows"]] == [shape.name for shape in TINY_SHAPES]
    assert results["rows"][-1]["forward_backward"]["ms"].keys() == {
        "axattn",
        "eager",
        "SDPA",
        "SDPA, copied",
    }
    assert not any(row["unsupported"] for row in results["rows"])
    *_, smaller_row, larger_row = results["saved_bytes"]
    assert larger_row["axattn"] / smaller_row["axattn"] == pytest.approx(4, rel=0.05)
    assert "### Pair bias: " in capsys.readouterr().out


def test_photograph_task_matches_the_reference():
    row = measure_task(make_photograph_task("plain", CPU, torch.float32, stride=40))
    assert row["size"].startswith("1x10x15 ")
    assert 0 < row["error_ratios"]["axattn"] <= 1


@pytest.mark.parametrize(
    "parameter, options", [("table", (3, 1)), ("table", (None, 0, 1)), ("rel", (3,)), ("rel", ())]
)
def test_position_baselines_match_the_reference(parameter, options):
    task = make_position_task(
        PositionShape("tiny", 2, 6, 2, 4, parameter, *options), CPU, torch.float32
    )
    row = measure_task(task)
    assert row["forward_backward"]["ms"].keys() == {"axattn", "eager", "SDPA"}


def test_reduction_baselines_match_the_reference():
    task = make_reduction_task(ReductionShape("tiny", 2, 12, 5, 2, 4), CPU, torch.float32)
    row = measure_task(task)
    assert row["forward_backward"]["ms"].keys() == {"axattn", "SDPA", "SDPA, chunks"}


def test_incorrect_baseline_is_not_timed_and_fails_the_command(run_command, monkeypatch):
    monkeypatch.setattr(
        runner, "get_baselines", lambda *_: {"sum": lambda q, k, v, axis: q + k + v}
    )
    status, results = run_command("plain.tiny.0")
    assert status == 1
    assert results["rows"][0]["forward_backward"]["ms"].keys() == {"axattn"}
    assert report.list_failures(results)[0].startswith("sum is incorrect on plain tiny 0")


def test_out_of_memory_baseline_fails_the_row(run_command, monkeypatch):
    exhaust_memory = mock.Mock(side_effect=torch.OutOfMemoryError)
    monkeypatch.setattr(
        runner, "get_baselines", lambda *_: {"eager": run_einsum_attention, "large": exhaust_memory}
    )
    status, results = run_command("plain.tiny.0")
    assert (status, results["rows"]) == (1, [])
    assert "OutOfMemoryError" in results["failures"]["plain tiny 0"]


def test_contended_measurement_is_retried(contention):
    contention.side_effect = ["busy", "busy", None]
    samples, remaining_contention = time_interleaved({"call": time.time}, CPU, 0, min_round_count=2)
    assert (len(samples["call"]), remaining_contention, contention.call_count) == (2, None, 3)


def test_contended_row_is_marked_and_excluded_from_the_means(run_command, contention, capsys):
    contention.side_effect = itertools.chain(["busy"] * 3, itertools.repeat(None))
    _, results = run_command("plain.tiny.[01]")
    contended_row, reliable_row = results["rows"]
    assert contended_row["contention"] == "busy" and "contention" not in reliable_row
    output = capsys.readouterr().out
    assert "tiny 0 (UNRELIABLE: busy)" in output
    speedup = report.get_speedup(reliable_row, "forward_backward")
    assert f"### Plain: {speedup:.1f}x forward + backward" in output


def test_peak_memory_counts_simultaneous_allocations():
    def call():
        for _ in range(3):
            tensors = [torch.empty(1000, dtype=torch.uint8) for _ in range(2)]
            del tensors

    assert measure_peak_bytes(call, CPU) == 2000


def test_roofline_is_bound_by_the_slowest_resource():
    workload = compute_attention_workload(
        10, 20, head_dim_qk=4, head_dim_v=8, group="plain", dtype=torch.float32
    )
    assert (
        PeakThroughput(1, 1e9, None).compute_roofline_seconds(workload, has_backward=False)
        == 2 * 200 * 12
    )
    assert (
        PeakThroughput(1e9, 1, None).compute_roofline_seconds(workload, has_backward=False)
        == 10 * 4 * 24
    )
    assert (
        PeakThroughput(1e9, 1e9, 1).compute_roofline_seconds(workload, has_backward=True) == 2 * 200
    )


def test_models_are_checked_and_then_timed(tmp_path, monkeypatch, capsys):
    def make_comparison(table, make_original):
        model = torch.nn.Linear(3, 3)
        pair = {"axattn": model, "original": make_original(model)}
        return Comparison(table, lambda: pair, (2, 3))

    comparisons = {
        table: make_comparison(table, lambda model: model) for table in ("models", "fuse")
    }
    comparisons["incorrect"] = make_comparison("fuse", lambda model: torch.nn.Linear(3, 3))
    monkeypatch.setattr(models_command, "COMPARISONS", comparisons)
    assert models_command.main(["--device=cpu", "--seconds=0", f"--out={tmp_path}"]) == 1
    results = json.loads(next(tmp_path.glob("*.json")).read_text())
    assert [*results["rows"]] == ["models", "fuse"] and "differ" in results["failures"]["incorrect"]
    assert "Speedup, training" in capsys.readouterr().out


@pytest.mark.parametrize("use_copy", [False, True])
@pytest.mark.parametrize(
    "options", [{"causal": True}, {"span": 3}, {"key_mask": torch.ones(2, 5, 4).tril().bool()}]
)
def test_axial_baselines_support_masks(use_copy, options):
    q, k, v = torch.randn(3, 2, 5, 4, 3, 8)
    expected = axial_attention(q, k, v, axis=0, **options)
    torch.testing.assert_close(run_einsum_attention(q, k, v, axis=0, **options), expected)
    torch.testing.assert_close(
        run_axial_sdpa(q, k, v, axis=0, use_copy=use_copy, **options), expected
    )


@pytest.mark.parametrize("seed", range(5))
def test_untuned_module_matches_its_baselines(seed):
    name, comparison = untuned.sample_comparison(seed, use_compile=False)
    row = ModelBenchmark(comparison, CPU).measure(seconds=0)
    assert row["difference"] < 1e-4
    assert name.split(". ")[1] in models_report.format_tables({"rows": {name: row}})["modules"]


def test_overhead_is_compared_with_sdpa(tmp_path, capsys):
    assert overhead.main(["--device=cpu", "--seconds=0", f"--out={tmp_path}"]) == 0
    rows = json.loads(next(tmp_path.glob("*.json")).read_text())["rows"]
    assert rows["SDPA"].keys() == {"inference", "forward_backward"}
    assert "`sr_attention`" in capsys.readouterr().out
