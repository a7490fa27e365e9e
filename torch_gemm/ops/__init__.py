"""torch.ops.fastgemm: one file for each op, which enters it in the registry."""

from . import (  # noqa: F401
    addmm,
    aten_product,
    attention,
    bmm,
    decode,
    large_result,
    layer_call,
    linear,
    linear_shared,
    linear_stored,
    migrations,
    mm,
    services,
)
