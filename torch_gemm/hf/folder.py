"""The files that `save_pretrained` writes of a model that has a FastGemmConfig.

A compressed weight keeps its name, and is one long row of words. Without torch_gemm, transformers
therefore stops at its shape, where it would start a weight that was merely missing at random.
"""

import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import modeling_utils
from transformers.core_model_loading import WeightConverter

from ..conversion.serving import serve, update_parents
from ..files import container
from ..files.layers import describe_layers, serve_as_described
from ..files.weights import as_stored, from_words
from ..formats import dtype_name
from ..native import FLOATING
from ..nn.kinds import why_not
from ..weight.frozen import FrozenWeight


def contents(model: Any) -> tuple[dict[str, Tensor], dict[str, str]]:
    """The tensors and the metadata. transformers would drop some, which the checksums must know."""
    parameters, ignored = model.state_dict(keep_vars=True), model._keys_to_ignore_on_save or ()
    stored = {tensor: as_stored(tensor) for tensor in set(parameters.values())}
    tensors = {name: stored[t][0] for name, t in parameters.items() if name not in ignored}
    tensors = modeling_utils.remove_tied_weights_from_state_dict(tensors, model)
    weights = {name: entry for name in tensors if (entry := stored[parameters[name]][1])}
    manifest = {"weights": weights, "layers": describe_layers(model)}
    return tensors, container.metadata_for(tensors, manifest | {"dtype": dtype_name(model.dtype)})


class _Ready:
    """A conversion op for transformers, which puts a weight in the place of its words."""

    def __init__(self, weight: nn.Parameter) -> None:
        self._weight = weight

    def __deepcopy__(self, memo: Any) -> "_Ready":
        return self

    def convert(
        self, words: dict[str, Any], *, full_layer_name: str, **_: Any
    ) -> dict[str, Tensor]:
        ((placed,),) = words.values()
        weight = self._weight.detach().to(placed.device)
        return {full_layer_name: nn.Parameter(weight)}


class Folder:
    def __init__(self, files: list[str], dtype: torch.dtype) -> None:
        """Maps the files and checks them. The weights report `dtype`, if that is a new one."""
        if dtype not in FLOATING:
            raise ValueError(f"A compressed model cannot be loaded in {dtype}.")
        with torch.inference_mode(False):
            tensors, self._manifest = container.read(list(map(Path, files)), "pt")
            cast = (
                {} if self._manifest["dtype"] == dtype_name(dtype) else {"dtype": dtype_name(dtype)}
            )
            self._weights = {
                name: from_words(tensors[name], entry | cast)
                for name, entry in self._manifest["weights"].items()
            }

    def converters(self) -> list[WeightConverter]:
        """They are all that is needed, since the files have the model's own names."""
        return [
            WeightConverter(f"^{re.escape(name)}$", name, [_Ready(weight)])  # type: ignore[list-item]
            for name, weight in self._weights.items()
        ]

    def serve(self, model: Any) -> None:
        """The model may have another head than the one that was saved, or none."""
        layers, prefix = self._manifest["layers"], f"{model.base_model_prefix}."
        for name, layer in model.named_modules():
            names = name, name.removeprefix(prefix), prefix + name
            described = next((layers[each] for each in names if each in layers), None)
            if why_not(layer):
                continue
            if described:
                serve_as_described(layer, described)
            elif any(isinstance(weight, FrozenWeight) for weight in layer.parameters(False)):
                serve(layer, "highest")
        model._weight_conversions = []  # which hold the weights
        update_parents(model)
