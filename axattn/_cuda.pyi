from collections.abc import Callable

from torch import Tensor

from .backends.native import ProblemDescriptor

runtime_version: int

class ProblemLayout:
    def __init__(self, descriptor: ProblemDescriptor, /) -> None: ...

def run_attention(
    layout: ProblemLayout,
    data_pointers: list[int],
    allocate: Callable[[int], Tensor],
    device_index: int,
    stream: int,
    /,
) -> list[str]: ...
def describe_kernels(dtype: int, head_dim_qk: int, head_dim_v: int, /) -> dict[str, int]: ...
def get_driver_version() -> int: ...
def get_shared_memory_limit(device_index: int, /) -> int: ...
