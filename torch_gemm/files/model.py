"""save and load."""

import os
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..conversion.serving import unserve, update_parents
from ..conversion.slots import Slot, check_model, overlapping
from ..nn.kinds import why_not
from ..weight.frozen import FrozenWeight
from ..weight.swap import swap
from . import container
from .layers import describe_layers, serve_as_described
from .weights import as_stored, from_words


def save(model: nn.Module, path: str | os.PathLike[str]) -> None:
    """Writes every parameter and buffer of `model`, compressed weights as they are stored.

    It needs the safetensors package. If it fails, a file that was at `path` is still whole.
    """
    check_model("save", model)
    places = _places("save", model)
    tensors, weights, ties = {}, dict[str, Any](), dict[str, str]()
    for tensor, (name, *others) in _names_by_tensor(places).items():
        if tensor.is_meta:
            raise ValueError(f"'{name}' has no values to save")
        tensors[name], entry = as_stored(tensor)
        weights |= {name: entry} if entry else {}
        ties |= dict.fromkeys(others, name)
    manifest = {"weights": weights, "ties": ties, "layers": describe_layers(model)}
    container.write(Path(path), tensors, manifest)


def load(model: nn.Module, path: str | os.PathLike[str]) -> nn.Module:
    """Makes `model` the one that was saved, in place: values, dtypes, ties and converted layers.

    `model` may be on the meta device. The file is mapped, so processes share one copy. A file that
    is damaged or is of another model raises ValueError, and changes nothing.
    """
    check_model("load", model)
    places, modules = _places("load", model), dict(model.named_modules())
    with torch.inference_mode(False):
        tensors, manifest = container.read([Path(path)])
        for name, entry in manifest["weights"].items():
            tensors[name] = from_words(tensors[name], entry)
        tensors |= {name: tensors[first] for name, first in manifest["ties"].items()}
        if mismatch := _mismatch(places, tensors) or _unservable(modules, manifest["layers"]):
            raise ValueError(f"{path} does not fit this model: {mismatch}")
        _install(places, tensors)
    for name, layer in modules.items():
        if described := manifest["layers"].get(name):
            serve_as_described(layer, described)
        else:
            unserve(layer)
    update_parents(model)
    return model


def _places(caller: str, model: nn.Module) -> dict[str, Slot]:
    """Where each parameter and buffer is held. It refuses a model that a file cannot stand for."""
    places, aliased = {}, overlapping(model)
    for path, module in model.named_modules():
        if type(module).get_extra_state is not nn.Module.get_extra_state:
            raise ValueError(f"{caller} cannot hold the extra state of '{path}'")
        for key, tensor in (module._parameters | module._buffers).items():
            name = f"{path}.{key}".lstrip(".")
            if tensor is None:
                continue
            if id(tensor) in aliased:
                raise ValueError(f"{caller} cannot hold '{name}', which overlaps another tensor")
            if type(tensor) not in (Tensor, nn.Parameter, FrozenWeight):
                raise ValueError(f"{caller} cannot hold '{name}', a {type(tensor).__name__}")
            if tensor.layout != torch.strided:
                raise ValueError(f"{caller} cannot hold '{name}', which is not dense")
            places[name] = module, key
    return places


def _names_by_tensor(places: dict[str, Slot]) -> dict[Tensor, list[str]]:
    names = defaultdict(list)
    for name, slot in places.items():
        names[getattr(*slot)].append(name)
    return names


def _mismatch(places: dict[str, Slot], tensors: dict[str, Tensor]) -> str:
    if name := min(places.keys() ^ tensors.keys(), default=None):
        return f"only the {'model' if name in places else 'file'} has '{name}'"
    for own, names in _names_by_tensor(places).items():
        name, saved = names[0], tensors[names[0]]
        if own.shape != saved.shape:
            return f"'{name}' is {list(own.shape)} in the model and {list(saved.shape)} in the file"
        if own.is_floating_point() != saved.is_floating_point():
            return f"'{name}' is {own.dtype} in the model and {saved.dtype} in the file"
        if not (own.is_cpu or own.is_meta):
            return f"'{name}' is on {own.device}. Load on the CPU, and move the model afterwards"
        if any(tensors[other] is not saved for other in names):
            return f"{names} are tied only in the model"
    return ""


def _unservable(modules: dict[str, nn.Module], layers: dict[str, Any]) -> str:
    for name in layers:
        layer = modules.get(name)
        reason = "it is missing" if layer is None else why_not(layer)
        if reason:
            return f"its layer '{name}' cannot be converted: {reason}"
    return ""


def _install(places: dict[str, Slot], tensors: dict[str, Tensor]) -> None:
    """Parameters stay the same objects, except those that only the file ties to another."""
    installed: dict[Tensor, Tensor] = {}
    for name, (module, key) in places.items():
        own, saved = getattr(module, key), tensors[name]
        if saved not in installed and isinstance(own, nn.Parameter):
            own.grad = None
            swap(own, nn.Parameter(saved, requires_grad=False))
            installed[saved] = own
        setattr(module, key, installed.setdefault(saved, saved))
