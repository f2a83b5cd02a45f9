"""Lists the backends, checks each usable one against the reference and times it."""

import argparse
import sys
import timeit
from typing import Any

import torch

from . import __version__, axial_attention, backends, use_backend
from .testing import ReferenceChecker, run_forward_backward


def _build_sample_call(device: torch.device, is_small: bool) -> tuple[dict[str, Any], torch.Tensor]:
    """Returns the arguments and `grad_out` of a call with relative position embeddings."""
    grid = (1, 2, 20, 2) if is_small else (2, 40, 56, 8)
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    shapes = {"q": (*grid, 8), "k": (*grid, 8), "v": (*grid, 16)}
    table_shapes = {"rel_q": (33, 8), "rel_k": (33, 8), "rel_v": (33, 16)}
    torch.manual_seed(0)
    arguments: dict[str, Any] = {
        name: (torch.randn(shape, device=device, dtype=dtype) / 2).requires_grad_()
        for name, shape in (shapes | table_shapes).items()
    }
    return arguments | {"axis": 1}, torch.randn_like(arguments["v"])


def _check_backend(name: str, device: torch.device) -> tuple[bool, str]:
    """Returns whether the backend matches the reference, and a line for the report."""
    is_interpreted = name == "triton" and backends.triton.INTERPRETED
    arguments, grad_out = _build_sample_call(device, is_small=is_interpreted)
    checker = ReferenceChecker(arguments, grad_out)

    def run_step() -> dict[str, torch.Tensor]:
        with use_backend(name):
            results = run_forward_backward(axial_attention, arguments, grad_out)
        torch.get_device_module(device).synchronize()
        return results

    try:
        checker.check(run_step())
    except Exception as error:  # The other backends are still checked.
        return False, f"FAILED: {error}"
    if is_interpreted:
        return True, "ok, in the interpreter"
    milliseconds = 1e3 * min(timeit.repeat(run_step, number=1, repeat=10))
    detail = f"  ({backends.cpu.DEFAULT_INSTRUCTION_SET})" if name == "cpu" else ""
    return True, f"ok {milliseconds:9.2f} ms{detail}"


def main() -> int:
    argparse.ArgumentParser("python -m axattn", description=__doc__).parse_args()
    devices = [torch.device(name) for name in ("cpu", "cuda")[: 1 + torch.cuda.is_available()]]
    print(f"axattn {__version__}, torch {torch.__version__}, {torch.get_num_threads()} CPU threads")
    print("Forward and backward with relative position embeddings, 2 x 40 x 56 positions, 8 heads:")
    all_passed = True
    for name in backends.BACKEND_NAMES:
        usable_devices = [
            device for device in devices if backends.get_unsupported_reason(name, device) is None
        ]
        if not usable_devices:
            device = devices[0 if name == "cpu" else -1]
            print(f"  {name:9}  -     not usable: {backends.get_unsupported_reason(name, device)}")
        for device in usable_devices:
            passed, line = _check_backend(name, device)
            print(f"  {name:9}  {device.type:4}  {line}")
            all_passed &= passed
    return 0 if all_passed else 1


if __name__ == "__main__":
    sys.exit(main())
