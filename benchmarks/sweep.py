"""Every interface beside stock PyTorch on random shapes, to find where we lose."""

import argparse
import random
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

import torch_gemm
from torch_gemm import FastLinear
from torch_gemm.cli.bench import progress
from torch_gemm.cli.timing import race

from .race import check
from .report import parse_options, spread, write_report

# Below this, the cost of a call from Python decides the race.
SMALL_SECONDS = 20e-6
MOST_WORK = 2**32
Pair = tuple[Callable[[], Tensor], Callable[[], Tensor]]  # ours, stock


def draw_size(bits: int) -> int:
    size = 2 ** random.uniform(0, bits)
    return random.choice([round(size), round(size), 2 ** (round(size).bit_length() - 1)])


def operand(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """In either layout, and now and then unaligned."""
    transposed, offset = random.random() < 0.5, random.random() < 0.2
    values = torch.randn(torch.Size(shape).numel() + offset).to(dtype)[offset:]
    return values.view(*shape[:-2], shape[-1], shape[-2]).mT if transposed else values.view(shape)


def mm(function: Callable[..., Tensor], dtype: torch.dtype, m: int, n: int, k: int) -> Pair:
    a, b = operand(m, k, dtype=dtype), operand(k, n, dtype=dtype)
    return partial(function, a, b), partial(torch.mm, a, b)


def addmm(m: int, n: int, k: int) -> Pair:
    operands = operand(m, n), operand(m, k), operand(k, n)
    return partial(torch_gemm.addmm, *operands, beta=2), partial(torch.addmm, *operands, beta=2)


def bmm(m: int, n: int, k: int) -> Pair:
    batch, m, n, k = draw_size(9), m % 128 + 1, n % 128 + 1, k % 128 + 1
    operands = operand(batch, m, k), operand(batch, k, n)
    return partial(torch.ops.fastgemm.bmm, *operands), partial(torch.bmm, *operands)


def layer(weight_dtype: torch.dtype | None, m: int, n: int, k: int, compiled: bool = False) -> Pair:
    stock, x = nn.Linear(k, n).requires_grad_(False), torch.randn(m, k)
    ours = FastLinear.from_linear(stock, weight_dtype=weight_dtype)
    if compiled:
        torch.compiler.reset()
        ours, stock = torch.compile(ours, backend="fastgemm"), torch.compile(stock)
    return partial(ours, x), partial(stock, x)


def backward(weight_dtype: torch.dtype | None, m: int, n: int, k: int) -> Pair:
    stock, x, seed = nn.Linear(k, n), torch.randn(m, k, requires_grad=True), torch.randn(m, n)
    stock.requires_grad_(weight_dtype is None)
    ours = FastLinear.from_linear(stock, weight_dtype=weight_dtype)

    def gradient(module: nn.Module) -> Callable[[], Tensor]:
        leaves = [x, *(p for p in module.parameters() if p.requires_grad)]
        return lambda: torch.autograd.grad(module(x), leaves, seed)[0]

    return gradient(ours), gradient(stock)


def wrapped_linear(m: int, n: int, k: int) -> Pair:
    operands = operand(m, k), operand(n, k), torch.randn(n)
    return partial(torch_gemm.linear, *operands), partial(nn.functional.linear, *operands)


def conversion(weight_dtype: torch.dtype, m: int, n: int, k: int) -> Pair:
    """Beside quantize_dynamic to fp16, PyTorch's own conversion. Each ends with a product."""
    weight, x = nn.Linear(k, n).weight, torch.randn(1, k)

    def converted(convert: Callable[[nn.Module], nn.Module]) -> Tensor:
        model = nn.Sequential(nn.Linear(k, n, bias=False, device="meta"))
        model[0].weight = weight
        return convert(model)(x)

    ours = partial(torch_gemm.convert, weight_dtype=weight_dtype)
    stock = partial(torch.ao.quantization.quantize_dynamic, dtype=torch.float16, inplace=True)
    return partial(converted, ours), partial(converted, stock)


INTERFACES: dict[str, Callable[[int, int, int], Pair]] = {
    "raw mm, fp32": partial(mm, torch.ops.fastgemm.mm, torch.float32),
    "raw mm, fp32, high": partial(
        mm, partial(torch.ops.fastgemm.mm, precision="high"), torch.float32
    ),
    "raw mm, bf16": partial(mm, torch.ops.fastgemm.mm, torch.bfloat16),
    "raw bmm, fp32": bmm,
    "wrapper addmm, fp32": addmm,
    "wrapper linear, fp32": wrapped_linear,
    "FastLinear, fp32 weights": partial(layer, None),
    "FastLinear, fp16 weights": partial(layer, torch.float16),
    "FastLinear, bf16 weights": partial(layer, torch.bfloat16),
    "FastLinear, int16 weights, high": partial(layer, torch.int16),
    "FastLinear, compiled": partial(layer, torch.float16, compiled=True),
    "forward and backward, trainable": partial(backward, None),
    "forward and backward, fp16 weights": partial(backward, torch.float16),
    "forward and backward, int16 weights": partial(backward, torch.int16),
    "convert to fp16": partial(conversion, torch.float16),
    "convert to int16": partial(conversion, torch.int16),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", type=int, default=60, help="for each interface")
    parser.add_argument("--only", default="", help="the interfaces whose names contain this")
    options = parse_options(parser)
    records, rows = [], []
    for name in (name for name in INTERFACES if options.only in name):
        random.seed(f"{name} {options.seed}")
        mine = []
        while len(mine) < options.shapes:
            m, n, k = draw_size(13), draw_size(15), draw_size(15)
            if m * n * k > MOST_WORK or max(m * n, n * k, m * k) > 2**26:
                continue
            ours, stock = INTERFACES[name](m, n, k)
            check(name, ours(), stock().double(), "bf16")
            seconds = race({"ours": ours, "stock": stock}, rounds=5, seconds=1, settle=False)
            gain = seconds["stock"] / seconds["ours"]
            mine.append({"interface": name, "m": m, "n": n, "k": k, "gain": gain, **seconds})
            if gain < 0.95 and seconds["stock"] > SMALL_SECONDS:
                progress(f"{name} {m}x{n}x{k}: {gain:.2f}x of {seconds['stock'] * 1e6:.0f} us")
        large = [r["gain"] for r in mine if r["stock"] > SMALL_SECONDS]
        small = [r["gain"] for r in mine if r["stock"] <= SMALL_SECONDS]
        losses = f"{sum(gain < 0.95 for gain in large)} of {len(large)}"
        rows.append([name, spread(large), losses, spread(small)])
        records += mine
    header = ["over stock PyTorch", "above 20 us", "of those, under 0.95x", "up to 20 us"]
    path = torch.ops.fastgemm._current_isa()
    write_report(options.output, f"sweep-{path}-{options.threads}", records, (header, rows))


if __name__ == "__main__":
    main()
