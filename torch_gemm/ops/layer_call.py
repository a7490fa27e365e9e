"""The ops for layers and modules in plain eager mode, where nothing traces them."""

from ..native import FORMAT_NAMES, PRECISIONS, ops
from ..torch_private import direct
from .registry import Op, register

forward, backward = direct(ops._forward.default), direct(ops._backward.default)
run_program = direct(ops._run_program.default)
grouped_linear, batched_product = direct(ops._grouped_linear.default), direct(ops.bmm.default)


def how(precision: str, format: str = "dense", out_features: int = 0, in_features: int = 0) -> int:
    """The argument that `How` in csrc/torch/products.h takes apart."""
    weight = FORMAT_NAMES.index(format) << 2 | out_features << 6 | in_features << 34
    return PRECISIONS.index(precision) | weight


register(Op(ops._forward.default, on_gpu=True))
register(Op(ops._backward.default))
register(Op(ops._run_program.default))
register(Op(ops._grouped_linear.default))
