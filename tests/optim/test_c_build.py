"""The C code under the sanitizers, on an emulated ARM and older x86 CPUs, and with no compiler at all."""

import os
import platform
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from zmoe_lab.optim import kernels

ROOT = Path(__file__).parents[2]


def compile_check(compiler, folder, *flags):
    if not shutil.which(compiler):
        pytest.skip(f"{compiler} is not installed")
    sources = [Path(__file__).with_name("check_kernels.c"), *(ROOT / "csrc").glob("*.c")]
    flags = [*flags, "-O3", "-ffp-contract=off", "-Wall", "-Wextra", "-Werror", f"-I{ROOT / 'csrc'}"]
    subprocess.run([compiler, *flags, *sources, "-lm", "-pthread", "-o", folder / "check"], check=True)
    return folder / "check"


def kernels_that_pass(*command):
    if not shutil.which(command[0]):
        pytest.skip(f"{command[0]} is not installed")
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout.split()


@pytest.mark.peer
def test_under_the_address_and_undefined_behaviour_sanitizers(tmp_path):
    program = compile_check("cc", tmp_path, "-fsanitize=address,undefined", "-fno-sanitize-recover=all")
    assert kernels_that_pass(program) == kernels.AVAILABLE[:-1]


@pytest.mark.peer
def test_neon_under_qemu(tmp_path):
    program = compile_check("aarch64-linux-gnu-gcc", tmp_path)
    assert kernels_that_pass("qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", program) == ["neon", "portable"]


@pytest.mark.peer
@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86 compiler")
def test_one_binary_serves_older_cpus(tmp_path):
    program = compile_check("cc", tmp_path)
    assert kernels_that_pass("qemu-x86_64", "-cpu", "Haswell", program) == ["avx2", "portable"]
    assert kernels_that_pass("qemu-x86_64", "-cpu", "Nehalem", program) == ["portable"]


@pytest.mark.install
@pytest.mark.parametrize("compiler", ["cc", "no-such-compiler"])
def test_a_wheel_builds_from_the_sdist_with_or_without_a_compiler(tmp_path, compiler):
    source = tmp_path / "source"
    shutil.copytree(
        ROOT, source, symlinks=True, ignore=shutil.ignore_patterns(".*", "build", "*.so", "*-info")
    )
    build = [sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, source]
    subprocess.run(build, check=True, env=os.environ | {"CC": compiler})
    names = zipfile.ZipFile(next(tmp_path.glob("*.whl"))).namelist()
    assert "zmoe_lab/optim/kernels.py" in names
    assert any("_native" in name for name in names) == (compiler == "cc")
