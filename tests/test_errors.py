"""Bad input raises an error that names the cause, and changes nothing."""
# ruff: noqa: E501  (the expected messages)

import os
import subprocess
import sys
from functools import partial

import pytest
import torch
from reference import ops

assert_expected_inline = pytest.importorskip("expecttest").assert_expected_inline


def messages(*calls):
    lines = []
    for call in calls:
        with pytest.raises((RuntimeError, ValueError, IndexError)) as caught:
            call()
        lines.append(str(caught.value).splitlines()[0] + "\n")
    return "".join(lines)


def test_wrong_shapes():
    a, b = torch.ones(2, 3), torch.ones(3, 4)
    text = messages(
        lambda: ops.mm(a, a),
        lambda: ops.mm(a[0], b),
        lambda: ops.bmm(a, b),
        lambda: ops.bmm(a.expand(2, 2, 3), b.expand(5, 3, 4)),
        lambda: ops.addmm(a, a, b),
        lambda: ops.addmm.out(b[0], a, b, out=torch.ones(4, 2)),
        lambda: ops.linear(a, b),
        lambda: ops.linear(a[0, 0], b),
        lambda: ops.linear(a, b.T, a[0]),
        lambda: ops.linear(a, b.T, residual=b),
    )
    assert_expected_inline(
        text,
        """\
fastgemm.mm: shapes [2, 3] and [2, 3] cannot be multiplied
fastgemm.mm: a must be 2-D, but has shape [3]
fastgemm.bmm: a must be 3-D, but has shape [2, 3]
fastgemm.bmm: shapes [2, 2, 3] and [5, 3, 4] cannot be multiplied
fastgemm.addmm: c of shape [2, 3] does not broadcast to the result's shape [2, 4]
fastgemm.addmm: out has shape [4, 2], but the result has shape [2, 4]
fastgemm.linear: x of shape [2, 3] does not fit a weight of shape [3, 4]
fastgemm.linear: x must have at least one dimension
fastgemm.linear: bias of shape [3] does not broadcast to the result's shape [2, 4]
fastgemm.linear: residual of shape [3, 4] does not broadcast to the result's shape [2, 4]
""",
    )


def test_wrong_types_names_and_devices():
    a = torch.ones(2, 2)
    text = messages(
        lambda: ops.mm(a.int(), a),
        lambda: ops.linear(a, a.cfloat()),
        lambda: ops.linear(a, a, a[0].bool()),
        lambda: ops.mm(a, a, out_dtype=torch.int8),
        lambda: ops.mm(a, a, precision="medium"),
        lambda: ops.linear(a, a, activation="tanh"),
        lambda: ops.mm(a, a.to("meta")),
    )
    assert_expected_inline(
        text,
        """\
fastgemm.mm: a must have dtype float32, float16, bfloat16 or float64, not Int
fastgemm.linear: weight must have dtype float32, float16, bfloat16 or float64, not ComplexFloat
fastgemm.linear: bias must have dtype float32, float16, bfloat16 or float64, not Bool
fastgemm.mm: out_dtype must have dtype float32, float16, bfloat16 or float64, not Char
fastgemm.mm: precision must be 'highest' or 'high', not 'medium'
fastgemm.linear: activation must be None, 'relu', 'relu6', 'gelu', 'gelu_tanh' or 'silu', not 'tanh'
fastgemm.mm: b and a must be on the same device
""",
    )


def test_overlapping_outputs_are_refused_untouched():
    buffer, other = torch.arange(40.0), torch.ones(4, 4)
    square, shifted = buffer[:16].view(4, 4), buffer[15:31].view(4, 4)
    text = messages(
        lambda: ops.addmm.out(other, other, other, out=buffer[:4].expand(4, 4)),
        lambda: ops.addmm.out(other, other, other, out=buffer.as_strided((4, 4), (3, 2))),
        lambda: ops.addmm.out(other, square, other, out=square),
        lambda: ops.addmm.out(other, other, shifted, out=square),
        lambda: ops.addmm.out(square.T, other, other, out=square),
        lambda: ops.addmm.out(square[0], other, other, out=square),
    )
    assert_expected_inline(
        text,
        """\
fastgemm.addmm: out overlaps itself: its strides are [0, 1]
fastgemm.addmm: out overlaps itself: its strides are [3, 2]
fastgemm.addmm: out overlaps a
fastgemm.addmm: out overlaps b
fastgemm.addmm: out overlaps c without being the same view of it
fastgemm.addmm: out overlaps c without being the same view of it
""",
    )
    assert torch.equal(buffer, torch.arange(40.0))


def test_a_result_too_large_to_allocate():
    column = torch.ones(1, 1).expand(2**24, 1)
    endless = torch.ones(1, 1).expand(2**40, 1)
    text = messages(lambda: ops.mm(column, column.T), lambda: ops.linear(endless, endless))
    assert_expected_inline(
        text,
        """\
fastgemm.mm: DefaultCPUAllocator: can't allocate memory (for a result of shape [16777216, 16777216])
fastgemm.linear: DefaultCPUAllocator: can't allocate memory (for a result of shape [1099511627776, 1099511627776])
""",
    )


def test_bad_stored_weights():
    x, stored = torch.ones(2, 8), ops._encode(torch.ones(4, 8), "int16")
    newer = stored.clone()
    newer[2] = 2
    linear = partial(ops.linear_stored, x)
    text = messages(
        lambda: linear(stored, "int16", 5, 8),
        lambda: ops.linear_stored(x[:, :7], stored, "int16", 4, 8),
        lambda: linear(stored[:-2], "int16", 4, 8),
        lambda: linear(torch.zeros_like(stored), "int16", 4, 8),
        lambda: linear(newer, "int16", 4, 8),
        lambda: linear(x, "int16", 4, 8),
        lambda: linear(stored, "int17", 4, 8),
        lambda: linear(stored, "int16", -4, 8),
        lambda: linear(stored, "int16", 4, 8, window=[0, 4, 1, 9]),
        lambda: linear(stored, "int16", 4, 8, window=[1, 4, 0, 8]),
        lambda: linear(torch.zeros(1, 8, 64).half(), "panels", 65, 8),
        lambda: linear(torch.zeros(1, 9, 64).half(), "panels", 64, 8),
        lambda: ops._decode(stored, "int16", 4, 8, torch.tensor([4]), torch.float32),
    )
    assert_expected_inline(
        text,
        """\
fastgemm.linear: the tensor is not a weight of shape [5, 8] in the format 'int16': its header gives another shape
fastgemm.linear: x of shape [2, 7] does not fit a weight of shape [4, 8]
fastgemm.linear: the tensor is not a weight of shape [4, 8] in the format 'int16': it is Short[224] instead of Short[226]
fastgemm.linear: the tensor is not a weight of shape [4, 8] in the format 'int16': it lacks that format's header
fastgemm.linear: the tensor is not a weight of shape [4, 8] in the format 'int16': it has format version 2, which needs a newer torch_gemm
fastgemm.linear: the tensor is not a weight of shape [4, 8] in the format 'int16': it is Float[2, 8] instead of Short[226]
fastgemm.linear: there is no weight format called 'int17'
fastgemm.linear: a weight of shape [-4, 8] has no window [0, -4, 0, 8]
fastgemm.linear: a weight of shape [4, 8] has no window [0, 4, 1, 9]
fastgemm.linear: a window must start at a multiple of 16
fastgemm.linear: the tensor is not a weight of shape [65, 8] in the format 'panels': it is Half[1, 8, 64] instead of Half[2, 8, 64]
fastgemm.linear: the tensor is not a weight of shape [64, 8] in the format 'panels': it is Half[1, 9, 64] instead of Half[1, 8, 64]
index 4 is out of range for a weight of 4 rows
""",
    )


@pytest.mark.parametrize(
    ("name", "printed"),
    [("portable", "portable"), ("sse9", "'sse9' is not a path that this processor can run")],
)
def test_forcing_a_path(name, printed):
    code = "import torch, torch_gemm; print(torch.ops.fastgemm._current_isa())"
    environment = os.environ | {"TORCH_GEMM_ISA": name}
    run = subprocess.run(
        [sys.executable, "-c", code], env=environment, capture_output=True, text=True
    )
    assert run.returncode == (name == "sse9")
    assert printed in run.stdout + run.stderr
