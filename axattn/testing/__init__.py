"""The tolerance rule and seeded test cases, for tests, benchmarks and `python -m axattn`."""

from .tolerance import ReferenceChecker, Results, flat_bias_attention, run_forward_backward

__all__ = ["ReferenceChecker", "Results", "flat_bias_attention", "run_forward_backward"]
