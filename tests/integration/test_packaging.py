"""An sdist builds a wheel that runs outside the checkout."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def run_python(*arguments, cwd, **environment):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.check_output(command, cwd=cwd, env=os.environ | environment, text=True)


@pytest.mark.parametrize(
    "compiler, cpu",
    [("c++", " ok "), ("no-such-compiler", "not usable"), ("without-openmp", "not usable")],
)
def test_install_from_sdist(tmp_path, compiler, cpu):
    if compiler == "without-openmp":
        script = tmp_path / "compiler.sh"
        script.write_text('case "$*" in *-fopenmp*) exit 1;; esac; exec c++ "$@"')
        compiler = f"sh {script}"
    run_python(
        "-m",
        "build",
        "--no-isolation",
        "--skip-dependency-check",
        "--sdist",
        "--outdir",
        tmp_path,
        cwd=ROOT,
    )
    site, (sdist,) = tmp_path / "site", tmp_path.glob("*.tar.gz")
    install = "-m", "pip", "install", "--no-deps", "--no-build-isolation", "--no-cache-dir"
    run_python(
        *install, "--target", site, sdist, cwd=tmp_path, CXX=compiler, CXXFLAGS="-O0", NVCC="none"
    )
    assert {path.name.split("-")[0] for path in site.iterdir()} == {"axattn"}

    # Without `site`, an editable install cannot make up for a missing file.
    path = os.pathsep.join([str(site), *(p for p in sys.path if "-packages" in p)])
    interpret = "1" if compiler == "no-such-compiler" else "0"  # once is enough
    lines = run_python(
        "-S", "-m", "axattn", cwd=tmp_path, PYTHONPATH=path, TRITON_INTERPRET=interpret
    )
    report = {line.split()[0]: line for line in lines.splitlines()}
    assert cpu in report["cpu"]
    assert interpret == "0" or " ok" in report["triton"]


def test_imports_point_down():
    layers = (
        "_core",
        "_triton",
        "backends",
        "_ops",
        "functional",
        "modules",
        "models",
        "fusing",
    )
    for rank, layer in enumerate(layers):
        for path in (ROOT / "axattn" / layer).resolve().rglob("*.py"):
            imported_layers = re.findall(r"from \.{2,}(?: import )?(\w+)", path.read_text())
            assert not {*imported_layers} & {*layers[rank + 1 :]}, path
