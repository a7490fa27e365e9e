"""Very large operands, and very many calls."""

import ctypes
import mmap
import random
import threading

import pytest
import torch
from reference import Stored, assert_product, ops, threads


def untouched(count, dtype):
    """Zeros that take no memory until they are written."""
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | 0x4000  # MAP_NORESERVE
    return torch.frombuffer(mmap.mmap(-1, count * dtype.itemsize, flags), dtype=dtype)


def allocated_bytes():
    """What glibc has handed out. Unlike the resident size, it shows a leak of a few bytes."""

    class Counts(ctypes.Structure):
        _fields_ = [("values", ctypes.c_size_t * 10)]

    mallinfo2 = ctypes.CDLL(None).mallinfo2
    mallinfo2.restype = Counts
    values = mallinfo2().values
    return values[4] + values[7]  # mapped blocks, and those in the heap


@pytest.mark.parametrize("precision", ["highest", "high"])
@pytest.mark.parametrize("m", [2, 200])
def test_offsets_past_2_to_the_32(isa, precision, m):
    def far_apart(rows, cols):
        stride = 2**32 // (rows - 1) + 1
        view = untouched(2**32 + rows + cols, torch.float16).as_strided((rows, cols), (stride, 1))
        return view.copy_(torch.randn(rows, cols))

    for a in (far_apart(m, 150), far_apart(150, m).T):
        for b in (far_apart(150, 130), far_apart(130, 150).T):
            out = far_apart(m, 130)
            c = out.clone()
            ops.addmm.out(out, a, b, precision=precision, out=out)
            assert_product(out, a, b, c=c, precision=precision)


def test_a_weight_of_more_than_2_to_the_31_elements():
    n, k = 2**15 + 8, 2**16
    weight, x = untouched(n * k, torch.float16).view(n, k), torch.randn(2, k)
    weight[-16:] = torch.randn(16, k)
    got = ops.linear(x, weight)
    assert not got[:, :-16].any()
    assert_product(got[:, -16:], x, weight[-16:].T)


def test_memory_does_not_grow_over_100_000_calls_of_changing_shapes():
    draw, data = random.Random(0), torch.randn(64, 200)
    formats = [Stored.of(data, format) for format in ops._formats()[1:]]

    def run(calls):
        for _ in range(calls // 5):
            m, n, k = draw.randint(1, 16), draw.randint(1, 64), draw.randint(1, 200)
            a, weight, bias = data[:m, :k], data[:n, :k], data[0, :n]
            ops.linear(a, weight, bias, activation="relu", precision="high")
            ops.addmm(bias, a, weight.T, out_dtype=torch.float16)
            draw.choice(formats).linear(data[:m])
            ops._backward(data[:m, :n], weight, 0, a, torch.float32, False, True)
            ops.linear_shared(
                a, [weight, weight], ["dense"] * 2, [n, n], [bias, None], ["", "gelu"], "highest"
            )

    run(10_000)
    before = allocated_bytes()
    run(100_000)
    assert allocated_bytes() - before < 300_000  # a leak in any one op would be 640 kB


def test_scratch_does_not_follow_the_matrices():
    a, b = torch.ones(20_000, 1500, dtype=torch.float16), torch.ones(1500, 70).T.contiguous().T
    out = torch.zeros(20_000, 70)
    before = allocated_bytes()
    with threads(1):
        for precision in ("highest", "high"):
            ops.addmm.out(out, a, b, precision=precision, out=out)
    assert torch.allclose(out, torch.tensor(3000.0), rtol=2**-9)
    assert allocated_bytes() - before < 15 * 2**20  # a widened copy of `a` would be 120 MB


def test_the_gil_is_released():
    a, out = torch.ones(3000, 3000), torch.zeros(3000, 3000)
    worker = threading.Thread(target=lambda: ops.addmm.out(out, a, a, out=out))
    seen, half_done = out.numpy(), False
    worker.start()
    while worker.is_alive() and not half_done:
        half_done = seen[0, 0] != 0 and seen[-1, -1] == 0
    worker.join()
    assert half_done
