"""Runs PyTorch code from inside an operator, unaffected by the caller's thread-local state."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from typing import Any

import torch


def run_isolated[Result](
    device: torch.device, function: Callable[..., Result], *arguments: Any
) -> Result:
    """Returns function(*arguments), run on a new thread and on the current stream of `device`.

    The new thread has autograd enabled, and none of the caller's autocast state, inference mode,
    saved-tensor hooks, dispatch modes, `torch.func` transforms or CUDA-graph memory pool.
    """
    stream = torch.cuda.current_stream(device) if device.type == "cuda" else None

    def run_function() -> Result:
        with ExitStack() as stack:
            # The caller can be this device's autograd thread, which is blocked until we return.
            stack.enter_context(torch.autograd.set_multithreading_enabled(False))
            if stream is not None:
                stack.enter_context(torch.cuda.device(device))
                stack.enter_context(torch.cuda.stream(stream))
            return function(*arguments)

    with ThreadPoolExecutor(1) as executor:
        return executor.submit(run_function).result()
