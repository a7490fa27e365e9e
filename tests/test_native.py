"""The kernels without torch: under sanitizers, between guard pages, and on other processors."""

import os
import platform
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from reference import ops

ROOT = Path(__file__).parents[1]
SOURCES = [*sorted(ROOT.glob("csrc/cpu/**/*.cpp")), ROOT / "tests/native/kernel_check.cpp"]
# binutils 2.35, as on RHEL 9, knows these, but neither AVX-VNNI nor AMX.
OLD_ASSEMBLER = "-Wa,-march=znver2+avx512f+avx512bw+avx512dq+avx512vl+avx512_vnni+avx512_bf16"
on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="emulates other processors")


def require(*programs):
    """CI installs them all, so there a missing one fails."""
    for program in programs:
        if not shutil.which(program):
            (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {program}")


def build(folder, compiler, *flags):
    command = [compiler, "-std=c++20", "-ffp-contract=off", "-pthread", "-w", *flags]

    def compile_one(source):
        built = folder / f"{source.stem}.o"
        subprocess.run([*command, "-I", ROOT / "csrc", "-c", source, "-o", built], check=True)
        return built

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        objects = list(pool.map(compile_one, SOURCES))
    subprocess.run([*command, *objects, "-o", folder / "kernel_check"], check=True)
    return folder / "kernel_check"


def paths_checked(*command, cases, threads):
    run = subprocess.run([*command, str(cases), str(threads)], capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    return run.stdout.split()


def test_no_bad_access_or_undefined_behaviour(tmp_path):
    require("clang++")
    sanitizers = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    program = build(tmp_path, "clang++", "-O0", *sanitizers)
    assert paths_checked(program, cases=250, threads=3) == ops._supported_isas()


def test_no_data_race_on_1_to_64_threads(tmp_path):
    require("clang++", "setarch")
    program = build(tmp_path, "clang++", "-O1", "-fsanitize=thread")
    # ThreadSanitizer cannot start under the wider address randomization of recent kernels.
    checked = paths_checked("setarch", "-R", program, cases=100, threads=64)
    assert checked == ops._supported_isas()


@on_x86
def test_an_old_assembler_will_do_and_older_processors_fall_back(tmp_path):
    require("qemu-x86_64")
    program = build(tmp_path, "g++", "-O2", OLD_ASSEMBLER)
    assert paths_checked(program, cases=2000, threads=2) == ops._supported_isas()
    with_avx2 = {"Haswell": 100, "Dhyana": 10, "Haswell,vendor=CentaurHauls": 10}
    for cpu, cases in (with_avx2 | {"Nehalem": 100, "Haswell,-xsave": 10}).items():
        paths = paths_checked("qemu-x86_64", "-cpu", cpu, program, cases=cases, threads=2)
        assert paths == ["avx2"] * (cpu in with_avx2) + ["portable"]


@on_x86
def test_aarch64(tmp_path):
    require("aarch64-linux-gnu-g++", "qemu-aarch64")
    program = build(tmp_path, "aarch64-linux-gnu-g++", "-O2", "-static")
    assert paths_checked("qemu-aarch64", program, cases=200, threads=2) == ["portable"]
