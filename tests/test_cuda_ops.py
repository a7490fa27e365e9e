"""The CUDA backend through the ops: on a GPU, or on the emulator from test_cuda_emulated.py."""

import contextlib
import os

import pytest
import torch
from reference import DTYPES, assert_product, ops
from test_differential import Case
from torch.utils._python_dispatch import TorchDispatchMode

import torch_gemm
from torch_gemm.native import TENSOR_CORES

EMULATED = "TORCH_GEMM_EMULATED" in os.environ
GPU = torch.cuda.is_available() and not EMULATED
DEVICE = "cpu" if EMULATED else "cuda"
pytestmark = pytest.mark.skipif(not GPU and not EMULATED, reason="needs a GPU")
needs_gpu = pytest.mark.skipif(not GPU, reason="needs a GPU")
f32, f16, bf16 = DTYPES


def randn(*shape, dtype=f32):
    return torch.randn(shape, device=DEVICE).to(dtype)


@pytest.fixture(autouse=True)
def default_kernels():
    ops._select_cuda(tensor_cores=False, hand_over=True)
    yield
    ops._select_cuda(tensor_cores=TENSOR_CORES, hand_over=True)


@pytest.fixture(params=[False, True], ids=["fma", "tensor_cores"])
def own_kernels(request, default_kernels):
    ops._select_cuda(tensor_cores=request.param, hand_over=False)


@contextlib.contextmanager
def cublas_setting(name, value):
    before = getattr(torch.backends.cuda.matmul, name)
    setattr(torch.backends.cuda.matmul, name, value)
    try:
        yield
        assert getattr(torch.backends.cuda.matmul, name) == value
    finally:
        setattr(torch.backends.cuda.matmul, name, before)


def test_random_products_keep_their_contracts(own_kernels):
    for seed in range(int(os.environ.get("TORCH_GEMM_CASES", "1000"))):
        case = Case(seed, DEVICE)
        case.random.choice([case.mm, case.bmm, case.addmm, case.linear])()


@pytest.mark.parametrize("m", [1, 3, 40])
@pytest.mark.parametrize("b_dtype", DTYPES)
@pytest.mark.parametrize("a_dtype", DTYPES)
def test_aligned_operands_with_a_split_k(own_kernels, a_dtype, b_dtype, m):
    k = 6152 if m < 8 else 584
    a = randn(m, k, dtype=a_dtype)
    for b in (randn(k, 72, dtype=b_dtype), randn(72, k, dtype=b_dtype).T):
        assert not ops._cuda_plan(a, b, "highest").endswith("x1")
        got = ops.mm(a, b, out_dtype=f32)
        assert_product(got, a, b)
        assert torch.dist(got.double(), a.double() @ b.double()) < 1e-6 * got.norm()
        assert torch.equal(got, ops.mm(a, b, out_dtype=f32))


def test_layers_that_share_an_input(own_kernels):
    x, weights, bias = randn(12, 512), [randn(40, 512, dtype=f16), randn(8, 512)], randn(40)
    first, second = ops.linear_shared(
        x, weights, ["dense"] * 2, [40, 8], [bias, None], ["", "silu"], "highest"
    )
    assert_product(first, x, weights[0].T, c=bias)
    assert_product(second, x, weights[1].T, activation="silu")


def test_gradients(own_kernels):
    x, weight = randn(20, 136).requires_grad_(), randn(144, 136).requires_grad_()
    upstream = randn(20, 144)
    torch_gemm.linear(x, weight).backward(upstream)
    assert_product(x.grad, upstream, weight)
    assert_product(weight.grad, upstream.T, x)


def test_a_stored_weight_is_refused():
    stored = torch.zeros(64, dtype=torch.int16, device=DEVICE)
    with pytest.raises(RuntimeError, match="not a weight format that a GPU can use"):
        ops.linear_stored(randn(2, 8), stored, "int16", 8, 8)


@pytest.mark.parametrize(
    ("shape", "types", "without", "with_tensor_cores"),
    [
        ((1, 4096, 4096), (f32, f16), "stream", "stream"),
        ((32, 4096, 4096), (f32, f16), "fma", "tf32_2x1"),
        ((32, 4096, 4096), (f32, f32), "fma", "tf32_2x2"),
        ((64, 4096, 4096), (f32, f16), "fma", "tf32_2x1"),
        ((96, 4096, 4096), (f32, f16), "aten", "tf32_2x1"),
        ((128, 512, 4096), (f32, f16), "fma", "tf32_2x1"),
        ((128, 4096, 4096), (f32, f32), "aten", "tf32_2x2"),
        ((32, 4096, 4096), (bf16, bf16), "aten", "aten"),
        ((64, 256, 7168), (bf16, bf16), "aten", "bf16"),
        ((4096, 32, 4096), (f16, f32), "fma", "tf32_2x1"),
        ((2048, 2048, 2048), (f32, f32), "aten", "aten"),
        ((2048, 2048, 2048), (f32, f16), "aten", "tf32_2x1"),
        ((64, 64, 64), (f16, f16), "fma", "fma"),
    ],
)
def test_choice_of_kernel(shape, types, without, with_tensor_cores):
    m, n, k = shape
    a = torch.empty(m, k, dtype=types[0], device=DEVICE)
    b = torch.empty(n, k, dtype=types[1], device=DEVICE).T
    assert ops._cuda_plan(a, b, "highest").split()[0] == without
    ops._select_cuda(tensor_cores=True, hand_over=True)
    assert ops._cuda_plan(a, b, "highest").split()[0] == with_tensor_cores


@pytest.mark.parametrize("rounds_parts", [True, False])
@pytest.mark.parametrize("dtype", DTYPES)
def test_handed_over_products_keep_their_contracts(dtype, rounds_parts):
    a, b, c = (
        randn(512, 264, dtype=dtype),
        randn(264, 512, dtype=dtype),
        randn(512, 512, dtype=dtype),
    )
    assert ops._cuda_plan(a, b, "highest") == "aten"
    with (
        cublas_setting("allow_fp16_reduced_precision_reduction", rounds_parts),
        cublas_setting("allow_bf16_reduced_precision_reduction", rounds_parts),
        torch.autocast(DEVICE),
    ):
        for out_dtype in DTYPES:
            assert_product(ops.mm(a, b, out_dtype=out_dtype), a, b)
        assert_product(ops.bmm(a[None], b[None]), a[None], b[None])
        for addend, beta in [(c, 2), (c[0], 1), (c.float(), -1), (c, 0)]:
            got = ops.addmm(addend, a, b, alpha=3, beta=beta)
            assert_product(got, a, b, c=addend, alpha=3, beta=beta)
        out = c.clone().T
        ops.addmm.out(out, a, b, out=out)
        assert_product(out, a, b, c=c.T)
        x = a.view(2, 256, 264)
        for epilogue in ({}, {"activation": "gelu"}, {"residual": c[:256]}):
            for bias in (None, c[0], c[:256]):
                assert_product(ops.linear(x, b.T, bias, **epilogue), x, b, c=bias, **epilogue)


@pytest.mark.parametrize(
    ("dtype", "rounds_parts", "calls"),
    [
        (f32, True, ["addmm.out"]),
        (bf16, False, ["addmm.out"]),
        (bf16, True, ["new_empty.default", "mm.dtype_out", "add.out"]),
    ],
)
def test_the_hand_over_copies_no_operand(dtype, rounds_parts, calls):
    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args, kwargs=None):
            seen.append(op.__name__)
            return op(*args, **(kwargs or {}))

    seen = []
    out, a, b, bias = (randn(*shape, dtype=dtype) for shape in [(8, 8), (8, 8), (8, 8), (8,)])
    with cublas_setting("allow_bf16_reduced_precision_reduction", rounds_parts), Recorder():
        torch_gemm.ops.aten_product._aten_product(out, a, b, False, bias, 1, 1, None, None)
    assert seen == calls


def test_fp16_sums_stop_the_hand_over():
    a, b = randn(512, 264, dtype=f16), randn(264, 512, dtype=f16)
    with cublas_setting("allow_fp16_accumulation", True):
        assert ops._cuda_plan(a, b, "highest") != "aten"
        assert_product(ops.mm(a, b), a, b)


@pytest.mark.parametrize("dtype", [f32, f16])
def test_with_tf32_allowed_only_one_tile_of_rows_stays(dtype):
    a, b = randn(40, 1024), randn(1024, 2048, dtype=dtype)
    assert ops._cuda_plan(a, b, "highest") != "aten"
    with cublas_setting("fp32_precision", "tf32"):
        assert ops._cuda_plan(a, b, "highest") == "aten"
        assert ops._cuda_plan(a[:32], b.repeat(1, 2), "highest") != "aten"
        assert_product(ops.mm(a, b), a, b, precision="high")


@pytest.mark.skipif("EMULATED_CODE" not in os.environ, reason="for test_cuda_emulated.py")
def test_kernels_follow_the_code_that_was_built():
    ops._select_cuda(tensor_cores=True, hand_over=False)
    want = {"0": "aten", "75": "fma"}[os.environ["EMULATED_CODE"]]
    assert ops._cuda_plan(randn(32, 512), randn(512, 64), "highest").split()[0] == want


def test_operands_that_aten_would_rearrange_are_not_handed_over():
    a = randn(512, 512)
    for b in (randn(512, 1024)[:, ::2], randn(1, 512).expand(512, 512)):
        assert ops._cuda_plan(a, b, "highest") != "aten"


@pytest.mark.parametrize("dtypes", [(f32, f16), (bf16, f32), (f16, bf16)])
def test_mixed_types_are_widened_for_cublas_only_where_many_rows_pay_for_it(dtypes):
    x, weight = randn(512, 264, dtype=dtypes[0]), randn(512, 264, dtype=dtypes[1])
    assert ops._cuda_plan(x, weight.T, "highest") == "aten"
    assert ops._cuda_plan(x[:64], weight.repeat(9, 1).T, "highest") != "aten"
    bias = randn(512)
    assert_product(ops.linear(x, weight, bias), x, weight.T, c=bias)


@needs_gpu
@pytest.mark.parametrize("m", [1, 32, 1024])
def test_a_cuda_graph_replays_on_new_data(m):
    x, weight = randn(m, 8192), randn(256, 8192)
    ops.linear(x, weight)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # which fails on a wait, and records only its own stream
        got = ops.linear(x, weight)
    x.normal_()
    graph.replay()
    assert_product(got, x, weight.T)


@pytest.mark.parametrize(
    "weight_dtype", [None, f16, bf16, pytest.param(torch.int16, marks=needs_gpu)]
)
def test_a_converted_layer_runs_on_the_weight_that_it_reports(weight_dtype):
    layer = torch_gemm.FastLinear.from_linear(torch.nn.Linear(512, 96), weight_dtype=weight_dtype)
    layer, x = layer.to(DEVICE), randn(16, 512).requires_grad_()
    weight, precision = layer.weight.detach().double(), torch_gemm.summary(layer).rows[0].precision
    got = layer(x)
    got.backward(got)
    assert_product(got, x, weight.T, c=layer.bias, precision=precision)
    assert_product(x.grad, got, weight, precision=precision)


@needs_gpu
def test_more_batch_entries_than_one_grid_holds(own_kernels):
    a, b = randn(70_000, 2, 3), randn(70_000, 3, 2)
    assert_product(ops.bmm(a, b), a, b)


@needs_gpu
@pytest.mark.parametrize("m", [2, 16])
def test_a_weight_of_more_than_2_to_the_31_elements(own_kernels, m):
    x, weight = randn(m, 2**16), torch.zeros(2**15 + 8, 2**16, dtype=f16, device=DEVICE)
    weight[-8:].normal_()
    got = ops.linear(x, weight)
    assert not got[:, :-8].any()
    assert_product(got[:, -8:], x, weight[-8:].T)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_device_that_is_not_the_current_one():
    a, b = randn(16, 4096).cuda(1), randn(4096, 64).cuda(1)
    assert_product(ops.mm(a, b), a, b)
    assert torch.cuda.current_device() == 0
