"""A model's converted layers, as a part of a file's manifest."""

from typing import Any

import torch
from torch import nn

from ..conversion.serving import serve
from ..formats import dtype_name
from ..nn.converted import Converted


def describe_layers(model: nn.Module) -> dict[str, Any]:
    layers = model.named_modules()
    return {name: _described(layer) for name, layer in layers if isinstance(layer, Converted)}


def _described(layer: Converted) -> dict[str, Any]:
    requests = {
        name: {key: value for key, value in request.items() if key != "hints"}
        | {"weight_dtype": dtype_name(request["weight_dtype"])}
        for name, request in layer._fastgemm_requests.items()
    }
    return {"precision": layer._fastgemm_precision, "requests": requests}


def serve_as_described(layer: nn.Module, described: dict[str, Any]) -> None:
    serve(layer, described["precision"])
    vars(layer)["_fastgemm_requests"] = {
        name: request | {"weight_dtype": getattr(torch, request["weight_dtype"], None)}
        for name, request in described["requests"].items()
    }
