"""From a validated problem to a backend's kernels, through autograd and torch's dispatcher."""

from .autograd import capture_problems, run_attention, run_score_stats

__all__ = ["capture_problems", "run_attention", "run_score_stats"]
