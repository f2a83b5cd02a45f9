from collections.abc import Callable

from torch import Tensor

from .backends.native import ProblemDescriptor

instruction_sets: tuple[str, ...]

class ProblemLayout:
    def __init__(self, descriptor: ProblemDescriptor, /) -> None: ...

def run_attention(
    layout: ProblemLayout,
    data_pointers: list[int],
    allocate: Callable[[int], Tensor],
    instruction_set: str,
    vectorization: int | None,
    thread_count: int,
    /,
) -> None: ...
def advise_huge_pages(address: int, byte_count: int, /) -> None: ...
