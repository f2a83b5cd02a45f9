"""The command-line arguments that the benchmarks share."""

from argparse import ArgumentParser
from pathlib import Path

import torch

from .result_files import RESULTS_DIRECTORY


def add_device_argument(parser: ArgumentParser) -> None:
    default = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", type=torch.device, default=default, help="cpu or cuda")


def add_seconds_argument(parser: ArgumentParser, default: float) -> None:
    parser.add_argument(
        "--seconds", type=float, default=default, help="the minimum duration of each comparison"
    )


def add_output_argument(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--out", type=Path, default=RESULTS_DIRECTORY, help="the directory for the result file"
    )
