"""Times the CPU forward pass in each instruction set, against the baselines in ONNX Runtime."""

import argparse
import re
import sys
from collections.abc import Callable, Sequence
from functools import partial
from statistics import median
from typing import Any

import onnxruntime
import torch
from tabulate import tabulate
from torch import Tensor, nn
from tqdm import tqdm

from axattn.backends import cpu, use_backend_config

from .arguments import add_output_argument, add_seconds_argument
from .layers.baselines import get_baselines
from .layers.tasks import Task, get_layer_tasks
from .result_files import AXATTN_LABEL, Row, build_header, format_row_name, write_results
from .timing import time_interleaved

CPU = torch.device("cpu")


def _export_to_onnx_runtime(function: Callable[..., Tensor], task: Task) -> Callable[[], Any]:
    """Returns a call that runs `function` on the task's arguments in ONNX Runtime."""
    tensors = {
        name: value.detach().contiguous()
        for name, value in task.arguments.items()
        if torch.is_tensor(value)
    }

    class Layer(nn.Module):
        def forward(self, *inputs: Tensor) -> Tensor:
            return function(**task.arguments | dict(zip(tensors, inputs, strict=True)))

    function(**task.arguments)  # This fills the baseline's caches with real tensors, not fake ones.
    program: Any = torch.onnx.export(
        Layer().eval(),
        (*tensors.values(),),
        input_names=[*tensors],
        opset_version=23,  # From this opset on, SDPA stays one operator.
        verbose=False,
    )
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # Its idle threads would otherwise spin while axattn is timed.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString(), options)
    return partial(session.run, None, {name: tensor.numpy() for name, tensor in tensors.items()})


def _run_with_instruction_set(instruction_set: str, task: Task) -> Tensor:
    with use_backend_config("cpu", cpu.CpuConfig(instruction_set=instruction_set)):
        return task.wrap_attention(task.attention)(**task.arguments)


@torch.no_grad()
def measure_inference(task: Task, seconds: float) -> Row:
    """Returns the median milliseconds of each instruction set and of each baseline."""
    calls: dict[str, Any] = {
        name: partial(_run_with_instruction_set, name, task) for name in cpu.INSTRUCTION_SETS
    }
    expected = _run_with_instruction_set("baseline", task)
    for name, attention in get_baselines(task.group, CPU, use_compile=False).items():
        calls[name] = _export_to_onnx_runtime(task.wrap_attention(attention), task)
        torch.testing.assert_close(torch.tensor(calls[name]()[0]), expected, rtol=1e-3, atol=1e-3)
    samples, contention = time_interleaved(calls, CPU, seconds)
    medians = {name: round(1e3 * median(times), 4) for name, times in samples.items()}
    axattn_medians = {name: medians.pop(name) for name in cpu.INSTRUCTION_SETS}
    row = {AXATTN_LABEL: axattn_medians, "baselines": medians}
    return row | ({"contention": contention} if contention else {})


def format_table(rows: dict[str, Row]) -> str:
    table = []
    for name, row in rows.items():
        baseline_ms, axattn_ms = min(row["baselines"].values()), min(row[AXATTN_LABEL].values())
        cells = {"Layer": format_row_name(name, row.get("contention"))}
        for instruction_set, ms in row[AXATTN_LABEL].items():
            cells[f"axattn {instruction_set}, ms"] = f"{ms:.3g}"
        cells["ONNX Runtime, ms"] = f"{baseline_ms:.3g}"
        cells["Speedup"] = f"{baseline_ms / axattn_ms:.1f}x"
        table.append(cells)
    return tabulate(table, "keys", "github", disable_numparse=True)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.inference", description=__doc__)
    parser.add_argument(
        "--match", default="", help='a regex to search in "GROUP NAME"; default: the main shapes'
    )
    add_seconds_argument(parser, default=2.0)
    add_output_argument(parser)
    options = parser.parse_args(argv)
    tasks = get_layer_tasks(include_all=bool(options.match))
    rows = {
        name: measure_inference(tasks[name](CPU, torch.float32), options.seconds)
        for name in tqdm([name for name in tasks if re.search(options.match, name)])
    }
    results = build_header(CPU, torch.float32) | {"rows": rows}
    write_results(options.out, results, "inference part" if options.match else "inference")
    print(format_table(rows))
    return 0 if rows else 1


if __name__ == "__main__":
    sys.exit(main())
