"""Gives layers, and the modules around them, their converted classes or their own again."""

from torch import nn

from ..fusion.program import forget
from ..nn.converted import Converted, change_class
from ..nn.fused import Fused, may_fuse
from ..nn.kinds import converted_type, type_for


def serve(layer: nn.Module, precision: str) -> None:
    change_class(layer, type_for(layer))
    vars(layer).setdefault("_fastgemm_requests", {})
    vars(layer)["_fastgemm_precision"] = precision


def unserve(layer: nn.Module) -> None:
    if isinstance(layer, Converted) and type(layer) is converted_type(layer._fastgemm_stock_type):
        change_class(layer, layer._fastgemm_stock_type)
        for name in ("_fastgemm_precision", "_fastgemm_requests"):
            vars(layer).pop(name, None)


def update_parents(model: nn.Module) -> None:
    """Has the modules around converted layers try fusion, or stop.

    It also turns TransformerEncoderLayer's own fused path, which calls no sublayer, off or back on.
    `activation_relu_or_gelu` is read only to choose that path.
    """
    serves = any(isinstance(module, Converted) for module in model.modules())
    for layer in model.modules():
        forget(layer)
        fuses = serves and may_fuse(layer)
        if isinstance(layer, Fused) and not fuses:
            change_class(layer, layer._fastgemm_stock_type)
        elif fuses and not isinstance(layer, Fused):
            change_class(layer, converted_type(layer.__class__))  # type: ignore[arg-type]
        if not isinstance(layer, nn.TransformerEncoderLayer):
            continue
        state = vars(layer)
        if any(isinstance(module, Converted) for module in layer.modules()):
            state.setdefault("stock_activation_relu_or_gelu", layer.activation_relu_or_gelu)
            layer.activation_relu_or_gelu = 0
        elif "stock_activation_relu_or_gelu" in state:
            layer.activation_relu_or_gelu = state.pop("stock_activation_relu_or_gelu")
