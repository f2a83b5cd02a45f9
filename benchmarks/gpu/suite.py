"""Compiles and checks the benchmark jobs in parallel, then times them one at a time."""

import os
import time
import traceback
from collections import deque
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from ..layers import report as layer_report
from ..models import report as model_report
from ..result_files import AXATTN_LABEL, Results, Row, write_results
from . import jobs
from .workers import DeviceLost, Worker

_MAX_WORKER_COUNT = 16


class BenchmarkSuite:
    """The jobs of one run, and their workers. All deadlines are time.monotonic() values."""

    def __init__(
        self, output_directory: Path, device: torch.device, compile_baselines: bool
    ) -> None:
        self.output_directory, self.device = output_directory, device
        self.compile_baselines = compile_baselines
        self.workers = [
            Worker() for _ in range(min(_MAX_WORKER_COUNT, len(os.sched_getaffinity(0))))
        ]
        self.jobs: list[str] = []
        self.rows: dict[str, Row] = {}
        self.failures: dict[str, str] = {}
        self.excluded_baselines: dict[str, list[str]] = {}
        self.header: Results = {}

    def prepare_jobs(self, parts: Collection[str], match: str, deadline: float) -> None:
        """Compiles and checks the jobs in parallel.

        No job starts in the last quarter of the time, because a timeout discards its worker.
        """
        self.jobs = jobs.list_jobs(parts, match)
        queue, last_start_time = deque(self.jobs), deadline - (deadline - time.monotonic()) / 4

        def drain_queue(worker: Worker) -> None:
            with suppress(IndexError):
                while time.monotonic() < last_start_time:
                    self._prepare_job(queue.popleft(), worker, deadline)

        with ThreadPoolExecutor(len(self.workers)) as executor:
            list(executor.map(drain_queue, self.workers))

    def get_unprepared_jobs(self) -> list[str]:
        return [job for job in self.jobs if self._find_worker(job) is None]

    def time_jobs(self, deadline: float) -> None:
        """Times the prepared jobs, then retries those that lacked memory or lost their worker."""
        self.header, peak_throughput = self.workers[0].call(
            deadline, jobs.describe_machine, self.device
        )
        self.header["peak_throughput"] = peak_throughput._asdict()

        def time_prepared_jobs() -> None:
            for job in self.jobs:
                if job not in self.rows and (worker := self._find_worker(job)):
                    self._update_row(job, worker, deadline, jobs.time_job, peak_throughput)

        time_prepared_jobs()
        for job in self.jobs:
            if job not in self.rows and self._find_worker(job) is None:
                self._prepare_job(job, self.workers[0], deadline)
                time_prepared_jobs()
        # The profiler stays attached to its process and slows later launches, so it comes last.
        for job in self.rows if self.device.type == "cuda" else ():
            if worker := self._find_worker(job):
                self._update_row(job, worker, deadline, jobs.profile_job)
        self.failures |= {
            job: "timeout" for job in self.jobs if job not in self.rows | self.failures
        }
        self._write_result_files()

    def stop_workers(self) -> None:
        with ThreadPoolExecutor(len(self.workers)) as executor:
            list(executor.map(Worker.stop, self.workers))

    def get_results(self, kind: str) -> Results:
        """Returns the content of a result file. `kind` is "layer" or "model"."""
        rows, failures, excluded_baselines = (
            {
                job.partition(" ")[2]: entries[job]
                for job in self.jobs
                if job in entries and job.startswith(kind)
            }
            for entries in (self.rows, self.failures, self.excluded_baselines)
        )
        if kind == "model":
            return self.header | {"rows": rows, "failures": failures}
        failures |= {
            f"{name}, {baselines}": "crashed the GPU"
            for name, baselines in excluded_baselines.items()
        }
        return self.header | {"rows": list(rows.values()), "failures": failures, "saved_bytes": []}

    def summarize(self) -> str:
        layer_results, model_results = self.get_results("layer"), self.get_results("model")
        return "\n\n".join(
            [layer_report.format_summary(layer_results), model_report.format_summary(model_results)]
        )

    def _find_worker(self, job: str) -> Worker | None:
        return next((worker for worker in self.workers if job in worker.prepared_jobs), None)

    def _prepare_job(self, job: str, worker: Worker, deadline: float) -> None:
        arguments = self.device, self.compile_baselines, self.excluded_baselines.get(job, [])
        if self._run_step(job, worker, deadline, jobs.prepare_job, *arguments) is not None:
            worker.prepared_jobs.add(job)
            self.failures.pop(job, None)

    def _update_row(self, job: str, worker: Worker, deadline: float, *call: Any) -> None:
        if (fields := self._run_step(job, worker, deadline, *call)) is None:
            worker.prepared_jobs.discard(job)
        else:
            self.rows[job] = self.rows.get(job, {}) | fields
            self._write_result_files()

    def _run_step(
        self,
        job: str,
        worker: Worker,
        deadline: float,
        function: Callable[..., Row | None],
        *arguments: Any,
    ) -> Row | None:
        """Returns the function's fields, or None if it failed or did not start."""
        if (start_time := time.monotonic()) >= deadline:
            return None
        fields: Row | None = None
        details = ""
        try:
            fields = worker.call(deadline, function, job, *arguments) or {}
        except Exception as error:
            details = f"\n{traceback.format_exc()}"
            self.failures[job] = f"{function.__name__}: {error!r}"[:300]
            if (
                isinstance(error, DeviceLost)
                and str(error)
                and not str(error).startswith(AXATTN_LABEL)
            ):
                self.excluded_baselines.setdefault(job, []).append(str(error))
        with (self.output_directory / "log.txt").open("a") as log:
            print(
                f"{function.__name__} {job}: {time.monotonic() - start_time:.1f} s{details}",
                file=log,
            )
        return fields

    def _write_result_files(self) -> None:
        for kind, suffix in (("layer", "all"), ("model", "models")):
            if (results := self.get_results(kind))["rows"]:
                write_results(self.output_directory, results, suffix)
