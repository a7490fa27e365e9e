"""The AMX paths: natively where the processor has them, and otherwise under tests/amx/emulator.py.

The library looks for AMX once in a process, so each test here starts another.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from amx import emulator
from expecttest import assert_expected_inline
from reference import ops

FOLDER = Path(emulator.__file__).parent


def has_amx_hardware():
    return sys.platform == "linux" and "amx_tile" in Path("/proc/cpuinfo").read_text()


def python(*arguments, **environment):
    environment = {**os.environ, "OMP_WAIT_POLICY": "passive", **environment}
    done = subprocess.run(
        [sys.executable, *arguments], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    if sys.platform != "linux" or "avx512" not in ops._supported_isas():
        pytest.skip("the tile route packs with AVX-512, which is not emulated")
    if has_amx_hardware():
        pytest.skip("tile instructions do not trap on a processor that has them")
    return str(emulator.build(tmp_path_factory.mktemp("amx")))


@pytest.mark.skipif(not has_amx_hardware(), reason="needs a processor with AMX")
def test_amx_products_natively():
    if "refused permission" in ops._amx_status():
        pytest.skip(ops._amx_status())
    assert ops._amx_status() == "available"
    python("-m", "pytest", FOLDER / "products.py")


@pytest.mark.parametrize("tests", ["products.py", "instructions.py"])
def test_amx_under_emulation(library, tests):
    output = python(
        FOLDER / "emulator.py", FOLDER / tests, AMX_EMULATOR=library, TORCH_GEMM_ISA="amx_tf32"
    )
    assert " passed" in output and " skipped" not in output


def test_amx_startup_on_each_kind_of_processor(library):
    cases = [
        ("", {}),
        ("amx_tf32", {}),
        ("avx512", {}),
        ("", {"has_tile": False}),
        ("", {"has_bf16": False}),
        ("", {"has_palette": False}),
        ("", {"enabled_in_xcr0": False}),
        ("", {"grants_permission": False}),
        ("", {"miscalculates": True}),
        ("amx", {"grants_permission": False}),
        ("amx_tf32", {"has_tf32": False}),
    ]
    results = json.loads(python(FOLDER / "startup.py", library, json.dumps(cases), LC_ALL="C"))
    lines = [f"{case}\n    {result}" for case, result in zip(cases, results, strict=True)]
    assert_expected_inline(
        "\n".join(lines),
        """\
('', {})
    amx, 1 requests, ran ['bf16_products', 'int8_products']: available
('amx_tf32', {})
    amx_tf32, 2 requests, ran ['bf16_products', 'tf32_products', 'int8_products']: available
('avx512', {})
    avx512, 0 requests, ran []
('', {'has_tile': False})
    avx512, 0 requests, ran []: the processor has no AMX-BF16
('', {'has_bf16': False})
    avx512, 0 requests, ran []: the processor has no AMX-BF16
('', {'has_palette': False})
    avx512, 0 requests, ran []: the processor or hypervisor reports no usable tile palette
('', {'enabled_in_xcr0': False})
    avx512, 0 requests, ran []: the operating system has not enabled the tile registers
('', {'grants_permission': False})
    avx512, 1 requests, ran []: Linux refused permission to use the tiles: Operation not permitted
('', {'miscalculates': True})
    avx512, 1 requests, ran ['bf16_products']: a trial product on the tiles came out wrong
('amx', {'grants_permission': False})
    ValueError: Linux refused permission to use the tiles: Operation not permitted
('amx_tf32', {'has_tf32': False})
    ValueError: the processor has no AMX-TF32""",
    )


@pytest.mark.parametrize("name", ["amx", "amx_tf32"])
def test_forcing_amx_where_it_is_missing_says_why(name):
    if name in ops._supported_isas():
        pytest.skip(f"this processor has {name}")
    before = ops._current_isa()
    with pytest.raises(ValueError, match=rf"'{name}' is not a path .* can run \(.+\); it has"):
        ops._select_isa(name)
    assert ops._current_isa() == before
