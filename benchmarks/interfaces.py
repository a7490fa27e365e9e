"""Each way to call torch_gemm, as a contest with stock PyTorch at a size that the sweep draws."""

import copy
import random
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import transformers
from torch import Tensor, nn

import torch_gemm
from torch_gemm import FastLinear


@dataclass
class Contest:
    ours: Callable[[], Tensor]
    stock: Callable[[], Tensor]
    want: Tensor  # in float64, from the weights as they are stored
    precision: str = "highest"  # a key of race.TOLERANCE


PRECISIONS = {torch.int16: "high", torch.int8: "int8", torch.int4: "int8"}


def draw_size(bits: int) -> int:
    size = 2 ** random.uniform(0, bits)
    return random.choice([round(size), round(size), 2 ** (round(size).bit_length() - 1)])


def operand(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """In either layout, and now and then unaligned."""
    transposed, offset = random.random() < 0.5, random.random() < 0.2
    values = torch.randn(torch.Size(shape).numel() + offset).to(dtype)[offset:]
    return values.view(*shape[:-2], shape[-1], shape[-2]).mT if transposed else values.view(shape)


def of_functions(
    ours: Callable, stock: Callable, *operands: Tensor, precision="highest"
) -> Contest:
    want = stock(*(each.double() for each in operands))
    return Contest(partial(ours, *operands), partial(stock, *operands), want, precision)


def of_modules(
    stock: nn.Module, weight_dtype: torch.dtype | None, run: Callable[..., Tensor], *inputs: Tensor
) -> Contest:
    ours = torch_gemm.convert(copy.deepcopy(stock), weight_dtype=weight_dtype)
    exact = torch_gemm.revert(copy.deepcopy(ours)).double()
    want = run(exact, *(x.double() if x.is_floating_point() else x for x in inputs))
    precision = PRECISIONS.get(weight_dtype, "highest")
    return Contest(partial(run, ours, *inputs), partial(run, stock, *inputs), want, precision)


def mm(dtype: torch.dtype, precision: str, m: int, n: int, k: int) -> Contest:
    ours, operands = torch.ops.fastgemm.mm, (operand(m, k, dtype=dtype), operand(k, n, dtype=dtype))
    if precision == "high":
        ours = partial(ours, precision="high")
    return of_functions(ours, torch.mm, *operands, precision=precision)


def addmm(m: int, n: int, k: int) -> Contest:
    functions = (partial(library.addmm, beta=2) for library in (torch_gemm, torch))
    return of_functions(*functions, operand(m, n), operand(m, k), operand(k, n))


def bmm(m: int, n: int, k: int) -> Contest:
    batch, m, n, k = draw_size(9), m % 128 + 1, n % 128 + 1, k % 128 + 1
    operands = operand(batch, m, k), operand(batch, k, n)
    return of_functions(torch.ops.fastgemm.bmm, torch.bmm, *operands)


def wrapped_linear(m: int, n: int, k: int) -> Contest:
    operands = operand(m, k), operand(n, k), torch.randn(n)
    return of_functions(torch_gemm.linear, nn.functional.linear, *operands)


def layer(dtype: torch.dtype | None, m: int, n: int, k: int, compiled: bool = False) -> Contest:
    stock, x = nn.Linear(k, n).requires_grad_(False), torch.randn(m, k)
    ours = FastLinear.from_linear(stock, weight_dtype=dtype)
    want = x.double() @ ours.weight.double().T + ours.bias
    if compiled:
        torch.compiler.reset()
        ours, stock = torch.compile(ours, backend="fastgemm"), torch.compile(stock)
    return Contest(partial(ours, x), partial(stock, x), want, PRECISIONS.get(dtype, "highest"))


def backward(dtype: torch.dtype | None, m: int, n: int, k: int) -> Contest:
    def gradient(module: nn.Module, x: Tensor, seed: Tensor) -> Tensor:
        leaves = [x, *(p for p in module.parameters() if p.requires_grad)]
        return torch.autograd.grad(module(x), leaves, seed)[0]

    stock = nn.Linear(k, n).requires_grad_(dtype is None)
    inputs = torch.randn(m, k, requires_grad=True), torch.randn(m, n)
    return of_modules(stock, dtype, gradient, *inputs)


def embedding(dtype: torch.dtype, m: int, n: int, k: int) -> Contest:
    stock = nn.Embedding(n, k % 4096 + 1).requires_grad_(False)
    return of_modules(stock, dtype, nn.Module.__call__, torch.randint(n, (m,)))


def block_sizes(n: int, k: int) -> dict[str, int]:
    heads, head_size = k % 12 + 1, random.choice([32, 64, 80, 128])
    sizes = {"hidden_size": heads * head_size, "num_attention_heads": heads}
    return sizes | {
        "intermediate_size": n % 4096 // 4 * 4 + 64,
        "num_hidden_layers": 2,
        "vocab_size": 8,
    }


def transformer(kind: str, dtype: torch.dtype, m: int, n: int, k: int) -> Contest:
    """Two fused layers, attention among them."""
    batch, length = draw_size(2), m % 512 + 1
    config = transformers.AutoConfig.for_model(kind, **block_sizes(n, k))
    stock = transformers.AutoModel.from_config(config).eval().requires_grad_(False)
    x = torch.randn(batch, length, config.hidden_size)
    return of_modules(stock, dtype, lambda model, x: model(inputs_embeds=x)[0], x)


def experts(dtype: torch.dtype, m: int, n: int, k: int) -> Contest:
    tokens, count = m % 512 + 1, draw_size(4) + 1
    sizes = block_sizes(n % 1024, k) | {"num_hidden_layers": 1, "num_key_value_heads": 1}
    model = transformers.MixtralModel(transformers.MixtralConfig(**sizes, num_local_experts=count))
    shares, choices = torch.rand(tokens, count).topk(2)

    def run(module: nn.Module, x: Tensor, shares: Tensor) -> Tensor:
        if x.dtype == torch.float64:  # which the grouped product does not take
            module.config._experts_implementation = "eager"
        return module(x, choices, shares)

    stock = model.layers[0].mlp.experts.requires_grad_(False)
    return of_modules(stock, dtype, run, torch.randn(tokens, sizes["hidden_size"]), shares)


def conversion(dtype: torch.dtype, m: int, n: int, k: int) -> Contest:
    """Beside quantize_dynamic to fp16, PyTorch's own conversion. Each ends with a product."""
    weight, x = nn.Linear(k, n).weight.detach(), torch.randn(1, k)

    def converted(convert: Callable[[nn.Module], nn.Module]) -> Tensor:
        model = nn.Sequential(nn.Linear(k, n, bias=False, device="meta"))
        model[0].weight = nn.Parameter(weight)
        return convert(model)(x)

    ours = partial(torch_gemm.convert, weight_dtype=dtype)
    stock = partial(torch.ao.quantization.quantize_dynamic, dtype=torch.float16, inplace=True)
    want = x.double() @ weight.double().T
    return Contest(partial(converted, ours), partial(converted, stock), want, "fp16")


NAMES = {torch.float16: "fp16", torch.bfloat16: "bf16", None: "fp32"}
NAMES |= {torch.int16: "int16", torch.int8: "int8", torch.int4: "int4"}
Maker = Callable[[int, int, int], Contest]


def in_formats(label: str, make: Callable, *dtypes: torch.dtype | None) -> dict[str, Maker]:
    return {f"{label}, {NAMES[dtype]} weights": partial(make, dtype) for dtype in dtypes}


INTERFACES: dict[str, Maker] = {
    "raw mm, fp32": partial(mm, torch.float32, "highest"),
    "raw mm, fp32, high": partial(mm, torch.float32, "high"),
    "raw mm, bf16": partial(mm, torch.bfloat16, "bf16"),
    "raw bmm, fp32": bmm,
    "wrapper addmm, fp32": addmm,
    "wrapper linear, fp32": wrapped_linear,
    **in_formats("FastLinear", layer, *NAMES),
    **in_formats("compiled FastLinear", partial(layer, compiled=True), torch.float16),
    **in_formats("forward and backward", backward, None, torch.float16, torch.int16, torch.int4),
    **in_formats("Embedding", embedding, torch.float16, torch.int16, torch.int8),
    **in_formats("BERT layers", partial(transformer, "bert"), torch.float16, torch.int8),
    **in_formats("Llama layers", partial(transformer, "llama"), torch.float16, torch.int4),
    **in_formats("experts", experts, torch.float16, torch.int4),
    **in_formats("convert", conversion, torch.float16, torch.int16),
}
