"""What the tests of layers and models share."""

import copy

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import torch_gemm

FROZEN = (torch.float16, torch.bfloat16, torch.int16, torch.int8, torch.int4)
FORMATS = (None, *FROZEN)
frozen_formats = pytest.mark.parametrize("weight_dtype", FROZEN, ids=str)
all_formats = pytest.mark.parametrize("weight_dtype", FORMATS, ids=str)

# The error in norm that a format may add to the output of a small model.
ERROR = {torch.float16: 1.5e-3, torch.bfloat16: 1.2e-2, torch.int16: 1.5e-3, None: 1e-5}
ERROR |= {torch.int8: 4e-2, torch.int4: 0.3}


def fast_layer(weight_dtype, in_features=96, out_features=61, **options):
    layer = torch_gemm.convert(
        nn.Linear(in_features, out_features, **options), weight_dtype=weight_dtype
    )
    assert torch_gemm.summary(layer).rows[0].reason == ""
    return layer


def converted_copy(model, weight_dtype):
    return torch_gemm.convert(copy.deepcopy(model), weight_dtype=weight_dtype)


def relative_error(got, want):
    assert got.shape == want.shape
    got, want = got.detach().double(), want.detach().double()
    return ((got - want).norm() / want.norm()).item()


def assert_near(got, want, weight_dtype):
    assert got.dtype == want.dtype
    assert relative_error(got, want) <= ERROR[weight_dtype]


class TiedModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(125, 64)
        self.hidden = nn.Linear(64, 64)
        self.head = nn.Linear(64, 125, bias=False)
        self.head.weight = self.embedding.weight

    def forward(self, tokens):
        return self.head(self.hidden(self.embedding(tokens)))


class Products(TorchDispatchMode):
    """Records the 2-D products that run, ours and ATen's."""

    ATEN = ("mm", "addmm", "linear", "_native_multi_head_attention")

    def __init__(self):
        super().__init__()
        self.ours, self.aten = [], []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name = func.overloadpacket.__name__
        if func.namespace == "fastgemm":
            self.ours.append(name)
        elif name in self.ATEN or name.startswith("_transformer_encoder"):
            self.aten.append(name)
        return func(*args, **(kwargs or {}))


def is_compressed(model):
    return all(row.bytes_after != row.bytes_before for row in torch_gemm.summary(model).rows)


def rounding_inputs(weight_dtype):
    """The format whose error is that of a product with the stored values: int8, or none."""
    return torch.int8 if weight_dtype in (torch.int8, torch.int4) else None
