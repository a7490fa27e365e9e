"""Importing this gives the CPU what the hand-over needs of a GPU."""

import torch


def widening(product):
    """`out_dtype`, which PyTorch implements only for GPUs."""

    def kernel(a, b, out_dtype, *, out):
        assert a.dtype == b.dtype and out_dtype == out.dtype == torch.float32
        return product(a.float(), b.float(), out=out)

    return kernel


aten = torch.library.Library("aten", "IMPL")
aten.impl("mm.dtype_out", widening(torch.mm), "CPU")
aten.impl("bmm.dtype_out", widening(torch.bmm), "CPU")
