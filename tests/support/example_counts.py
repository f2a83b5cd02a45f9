"""The number of random cases. With AXATTN_THOROUGH=1 the suite takes about twice as long."""

import os

import pytest

IS_THOROUGH = os.environ.get("AXATTN_THOROUGH") == "1"


def skip_if_interpreted(kernel):
    """Skips a slow case whose code the other cases also cover."""
    if str(kernel) == "triton" and kernel.is_emulated and not IS_THOROUGH:
        pytest.skip("set AXATTN_THOROUGH=1")


def get_example_count(default_count):
    return 4 * default_count if IS_THOROUGH else default_count
