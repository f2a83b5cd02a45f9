"""The choice of a backend, and `python -m axattn`."""

import os
import re
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from axattn import __main__ as command
from axattn import axial_attention, backends, use_backend
from axattn._core.problem import Operands, Options
from axattn.backends import cpu
from axattn.testing.cases import Case
from tests.support.backends import CPU


def get_selected_backend(device="cpu"):
    q = torch.zeros(1, 1, 1, 1, device=device)
    return backends.select_backend(Operands(q, q, q), Options(0, 1.0))[0].backend


def run_python(*arguments, **environment):
    environment = os.environ | {"TRITON_INTERPRET": "0"} | environment
    return subprocess.check_output([sys.executable, *arguments], env=environment, text=True)


def test_defaults():
    assert get_selected_backend() == "cpu"
    assert get_selected_backend("meta") == "reference"


def test_use_backend_nests_and_is_thread_local():
    with use_backend("reference"), ThreadPoolExecutor() as pool:
        with pytest.raises(ZeroDivisionError), use_backend("cpu"):
            assert get_selected_backend() == "cpu"
            raise ZeroDivisionError
        assert get_selected_backend() == "reference"
        assert pool.submit(get_selected_backend).result() == "cpu"
    assert get_selected_backend() == "cpu"


def test_unknown_name():
    with (
        pytest.raises(ValueError, match=r"name must be one of .* but is 'flash'"),
        use_backend("flash"),
    ):
        pass


def test_forced_backend_raises_with_the_unsupported_reason():
    arguments, _ = Case().build("meta")
    with use_backend("cpu"), pytest.raises(RuntimeError, match="the tensors are on meta"):
        axial_attention(**arguments)


def test_backward_uses_the_backend_of_its_forward():
    arguments, grad_out = Case().build()
    with CPU() as calls:
        out = axial_attention(**arguments)
        with use_backend("reference"):
            out.backward(grad_out)
    assert [(call.backend, call.backward_backend) for call in calls] == [("cpu", "cpu")]


def test_missing_extension_warns_once_and_falls_back_to_the_reference(monkeypatch):
    arguments, _ = Case().build()
    with use_backend("reference"):
        expected = axial_attention(**arguments)
    monkeypatch.setattr(cpu, "_load_error", "no build")
    monkeypatch.setattr(backends, "_warning_keys", set())
    with pytest.warns(RuntimeWarning, match="no build"):
        assert torch.equal(axial_attention(**arguments), expected)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        axial_attention(**arguments)


def test_import_loads_neither_a_kernel_nor_cuda():
    expression = "'axattn._triton' in sys.modules, torch.cuda.is_initialized()"
    code = f"import sys, torch, axattn; print({expression})"
    assert run_python("-c", code).split() == ["False", "False"]


def test_command_checks_and_times_each_backend():
    lines = run_python("-m", "axattn", AXATTN_CPU_ISA="baseline").splitlines()
    report = {line.split()[0]: line for line in lines[2:]}
    assert report.keys() == set(backends.BACKEND_NAMES)
    assert " ok " in report["cpu"] and report["cpu"].endswith("ms  (baseline)")
    assert (" ok " if torch.cuda.is_available() else "not usable") in report["triton"]


def test_command_reports_an_incorrect_output(monkeypatch, capsys):
    def write_zero_output(builder, options, config):
        builder.run(torch.Tensor.zero_, builder.tensors["out"])

    monkeypatch.setattr(cpu, "plan_forward", write_zero_output)
    monkeypatch.setattr(sys, "argv", ["axattn"])
    assert command.main() == 1
    (failure,) = re.findall(r".*FAILED.*", capsys.readouterr().out)
    assert re.match(r" +cpu +cpu +FAILED: errors as multiples of their bounds: {'out': \d", failure)


@pytest.mark.parametrize(
    "attribute, reason",
    [
        ("_INSTALLED", "not installed"),
        ("_HAS_COMPILER", "C compiler"),
        ("_HAS_PYTHON_HEADERS", "Python.h"),
    ],
)
def test_a_missing_part_of_the_gpu_toolchain_is_named(monkeypatch, attribute, reason):
    monkeypatch.setattr(backends.triton, "INTERPRETED", False)
    monkeypatch.setattr(backends.triton, attribute, False)
    assert reason in backends.get_unsupported_reason(backends.AUTO, torch.device("cuda"))
