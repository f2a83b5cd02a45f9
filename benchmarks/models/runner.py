"""Checks and then times the models of one comparison."""

from collections import Counter
from collections.abc import Mapping
from functools import partial
from statistics import median

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from axattn import record_calls

from ..result_files import AXATTN_LABEL, CUDA_GRAPH_SUFFIX, Row
from ..timing import (
    Call,
    capture_cuda_graphs,
    measure_kernel_times,
    measure_peak_bytes,
    measure_saved_bytes,
    time_interleaved,
)
from .report import MODES
from .zoo import Comparison

# The models whose outputs must match those of axattn's model.
_EQUIVALENT_MODELS = ("original", "transformers", "eager", "SDPA", f"{AXATTN_LABEL} compiled")
_MIN_ROUND_COUNT = 3
_WARM_UP_COUNT = 3  # mode="reduce-overhead" replays its graph from the third call on
_PROFILED_KERNEL_COUNT = 20


class ModelBenchmark:
    """The constructor compiles and checks the models."""

    def __init__(self, comparison: Comparison, device: torch.device) -> None:
        torch.manual_seed(0)
        is_gpu, (batch_size, *sample_shape) = device.type == "cuda", comparison.input_shape
        self.device, self.use_autocast = device, is_gpu and comparison.use_autocast
        self.models = {name: model.to(device) for name, model in comparison.build_models().items()}
        self.x = torch.randn(
            batch_size * (comparison.gpu_batch_multiplier if is_gpu else 1),
            *sample_shape,
            device=device,
        )
        self.row: Row = {"table": comparison.table, "size": "x".join(map(str, self.x.shape))}
        self._check_outputs()
        with record_calls() as calls:
            self._select_mode("training")[AXATTN_LABEL]()
        self.row["backends"] = dict(Counter(call.backend or "original code" for call in calls))
        for mode in MODES if is_gpu else ():
            for call in [*self._select_mode(mode).values()] * _WARM_UP_COUNT:
                call()

    def measure(self, seconds: float) -> Row:
        row, is_whole_model = dict(self.row), self.row["table"] == "models"

        def time_calls(calls: Mapping[str, Call]) -> dict[str, float]:
            samples, contention = time_interleaved(calls, self.device, seconds, _MIN_ROUND_COUNT)
            if contention:
                row["contention"] = contention
            return {name: round(1e3 * median(times), 3) for name, times in samples.items()}

        for mode in MODES:
            row[mode] = time_calls(calls := self._select_mode(mode))
            if self.device.type == "cuda" and is_whole_model:
                row[mode + CUDA_GRAPH_SUFFIX] = time_calls(capture_cuda_graphs(calls, self.device))
        if is_whole_model:
            row["peak_bytes"] = {
                name: measure_peak_bytes(call, self.device) for name, call in calls.items()
            }
            row["saved_bytes"] = {
                name: measure_saved_bytes(partial(self._run_forward, model))
                for name, model in self.models.items()
            }
        return row

    def profile(self) -> dict[str, dict[str, float]]:
        """Returns the total and the slowest GPU kernel times of axattn's model by mode, in µs."""
        profiles = {}
        for mode in MODES:
            times = measure_kernel_times(self._select_mode(mode)[AXATTN_LABEL], repeat_count=1)
            slowest = sorted(times, key=times.__getitem__, reverse=True)[:_PROFILED_KERNEL_COUNT]
            profiles[mode] = {"total": round(sum(times.values()), 1)} | {
                name: times[name] for name in slowest
            }
        return profiles

    def _select_mode(self, mode: str) -> dict[str, Call]:
        """Puts the models in "inference" or "training" mode, and returns a call for each."""
        function = (
            self._run_training_step if mode == "training" else torch.no_grad()(self._run_forward)
        )
        return {
            name: partial(function, model.train(mode == "training"))
            for name, model in self.models.items()
        }

    def _check_outputs(self) -> None:
        for name in self.models.keys() & _EQUIVALENT_MODELS:
            with torch.no_grad():
                actual, expected = (
                    self._run_forward(self.models[key].eval()).to(torch.float32, copy=True)
                    for key in (AXATTN_LABEL, name)
                )
            difference = self.row["difference"] = float(
                (actual - expected).norm() / expected.norm()
            )
            if not difference < (tolerance := 5e-2 if self.use_autocast else 1e-4):
                raise RuntimeError(
                    f"the outputs differ from those of {name!r} by a relative error of "
                    f"{difference:.1e} (tolerance {tolerance:g})"
                )

    def _run_forward(self, model: nn.Module) -> Tensor:
        with torch.autocast("cuda", torch.bfloat16, enabled=self.use_autocast, cache_enabled=False):
            y = model(self.x)
        return y[-1] if isinstance(y, list) else tree_leaves(y)[0]

    def _run_training_step(self, model: nn.Module) -> object:
        y = self._run_forward(model)
        parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        return torch.autograd.grad(y, parameters, torch.ones_like(y), allow_unused=True)
