"""Builds the CPU and CUDA kernels with ninja. They depend on pybind11, but not on torch."""

import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

import ninja
import pybind11
from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

SOURCE_DIRECTORY = Path("csrc").resolve()
CXX = shlex.split(os.environ.get("CXX", "c++"))
COMPILE_COMMAND = [
    *(*CXX, "-std=c++17", "-O3", "-fPIC", "-fvisibility=hidden", "-ffp-contract=fast"),
    *("-Wall", "-Wextra", "-Wno-psabi", *shlex.split(os.environ.get("CXXFLAGS", ""))),
]
PYTHON_INCLUDE_FLAGS = [
    *("-isystem", pybind11.get_include()),
    *("-isystem", sysconfig.get_path("include")),
]
CAPABILITIES_BY_ARCHITECTURE = {
    "Ampere": "8.0 8.6+PTX",
    "Ada": "8.9+PTX",
    "Hopper": "9.0+PTX",
    "Blackwell": "10.0 12.0+PTX",
}


class Library(NamedTuple):
    objects: dict[str, tuple[str, list[str]]]  # object name -> (source path, compile command)
    link_command: list[str]


def find_nvcc() -> str | None:
    """Returns $NVCC if it is set, or else the build requirement's nvcc, or else the system's."""
    if "NVCC" not in os.environ:
        for distribution in metadata.distributions(name="nvidia-cuda-nvcc"):
            return next(
                str(file.locate()) for file in distribution.files or () if file.name == "nvcc"
            )
    toolkit_directory = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")
    return shutil.which(
        os.environ.get("NVCC", "nvcc"), path=f"{os.environ.get('PATH')}:{toolkit_directory}"
    )


def can_compile(source: str, *flags: str) -> bool:
    command = [*COMPILE_COMMAND, "-x", "c++", "-", "-shared", *flags, "-o", os.devnull]
    result = subprocess.run(command, input=source, text=True, capture_output=True)
    print(result.stderr, end="", file=sys.stderr)
    return result.returncode == 0


def configure_cpu_library() -> Library | None:
    """Returns None if the compiler lacks OpenMP."""
    if sys.platform == "darwin":  # torch provides the OpenMP runtime.
        openmp_flags, link_flags = ["-Xpreprocessor", "-fopenmp"], ["-undefined", "dynamic_lookup"]
    else:
        openmp_flags, link_flags = ["-fopenmp"], ["-fopenmp"]
    if not can_compile("void f() {\n#pragma omp parallel\n;\n}", *openmp_flags, *link_flags):
        print(
            "axattn: the C++ compiler lacks OpenMP, so the CPU kernels are skipped", file=sys.stderr
        )
        return None
    instruction_sets: dict[str, list[str]] = {"baseline": []}
    if platform.machine() == "x86_64":
        avx2_flags = ["-mavx2", "-mfma", "-mf16c"]
        avx512_flags = [*avx2_flags, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]
        instruction_sets |= {"avx2": avx2_flags, "avx512": avx512_flags}
    objects = {
        isa: ("cpu/kernel.cpp", [*COMPILE_COMMAND, f"-DAXATTN_ISA={isa}", *flags, *openmp_flags])
        for isa, flags in instruction_sets.items()
    }
    objects |= {
        "binding": ("cpu/binding.cpp", COMPILE_COMMAND + PYTHON_INCLUDE_FLAGS),
        "plan": ("cpu/plan.cpp", COMPILE_COMMAND),
    }
    return Library(objects, [*COMPILE_COMMAND, "-shared", *link_flags])


def get_gencode_flags() -> list[str]:
    """Converts TORCH_CUDA_ARCH_LIST to nvcc flags, omitting compute capabilities below 8.0."""
    arch_list = os.environ.get("TORCH_CUDA_ARCH_LIST") or "8.0 9.0+PTX"
    for architecture, capabilities in CAPABILITIES_BY_ARCHITECTURE.items():
        arch_list = arch_list.replace(architecture, capabilities)
    flags = []
    for major, minor, ptx in re.findall(r"(\d+)\.(\d[af]?)(\+PTX)?", arch_list):
        for kind in ("sm", "compute")[: 1 + bool(ptx)] if int(major) >= 8 else ():
            flags.append(f"-gencode=arch=compute_{major}{minor},code={kind}_{major}{minor}")
    return flags


def configure_cuda_library(nvcc: str) -> Library:
    command = [
        nvcc,
        f"--options-file={SOURCE_DIRECTORY}/cuda/nvcc.options",
        f"-I{SOURCE_DIRECTORY}/cuda/ptx",
        *get_gencode_flags(),
    ]
    command += [
        "-Xcompiler=-fPIC,-fvisibility=hidden",
        *shlex.split(os.environ.get("NVCCFLAGS", "")),
    ]
    objects = {
        dtype: ("cuda/launch.cu", [*command, f"-DAXATTN_DTYPE={dtype}"])
        for dtype in ("float32", "bfloat16", "float16")
    }
    objects["binding"] = "cuda/binding.cpp", COMPILE_COMMAND + PYTHON_INCLUDE_FLAGS
    objects["device"] = "cuda/device.cu", command
    # nvcc searches lib64, but NVIDIA's wheels put the runtime in lib.
    library_directory = Path(nvcc).resolve().parents[1] / "lib"
    return Library(
        objects, [nvcc, "-shared", "-cudart=static", f"-L{library_directory}", *get_gencode_flags()]
    )


# Without a compiler or Python.h, the package still installs, and each backend reports the reason.
LIBRARIES = {}
if (
    os.name == "posix"
    and shutil.which(CXX[0])
    and Path(sysconfig.get_path("include"), "Python.h").exists()
):
    if library := configure_cpu_library():
        LIBRARIES["axattn._cpu"] = library
    if (nvcc := find_nvcc()) and get_gencode_flags():
        LIBRARIES["axattn._cuda"] = configure_cuda_library(nvcc)


class NinjaBuild(build_ext):
    def build_extension(self, extension: Extension) -> None:
        library = LIBRARIES[extension.name]
        build_directory = Path(self.build_temp, extension.name)
        output_path = Path(self.get_ext_fullpath(extension.name)).resolve()
        build_directory.mkdir(parents=True, exist_ok=True)

        def make_variables(command: list[str]) -> dict[str, str]:
            return {"tool": ninja.escape(shlex.join(command))}

        with open(build_directory / "build.ninja", "w") as file:
            writer = ninja.Writer(file)
            command = "$tool -MMD -MF $out.d -c $in -o $out"
            writer.rule("compile", command, "$in: $out", depfile="$out.d", deps="gcc")
            writer.rule("link", "$tool $in -o $out", "$out")
            for name, (source, compile_command) in library.objects.items():
                variables = make_variables(compile_command)
                source_path = str(SOURCE_DIRECTORY / source)
                writer.build(f"{name}.o", "compile", source_path, variables=variables)
            object_files = [f"{name}.o" for name in library.objects]
            variables = make_variables(library.link_command)
            writer.build(str(output_path), "link", object_files, variables=variables)
        if subprocess.run([Path(ninja.BIN_DIR, "ninja"), "-C", build_directory]).returncode:
            raise CompileError(f"{extension.name} failed to compile")


setup(
    # `triton_kernels` is the import name of a package of Triton's own.
    packages=[
        *find_packages(include=["axattn*"], exclude=["axattn._triton*"]),
        "axattn._triton",
        *(f"axattn._triton.{name}" for name in find_packages("triton_kernels")),
    ],
    package_dir={"axattn._triton": "triton_kernels"},
    # An outdated nvcc must not fail the installation: the Triton backend supports the same calls.
    ext_modules=[Extension(name, [], optional=name == "axattn._cuda") for name in LIBRARIES],
    cmdclass={"build_ext": NinjaBuild},
)
