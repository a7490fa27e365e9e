"""FastGemmConfig, and the quantizer through which `from_pretrained` converts a model."""

from typing import Any

import torch
from torch import nn
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from ..conversion.calibration import Calibrate
from ..conversion.choices import Filter
from ..conversion.convert import check_arguments, convert, revert
from ..formats import dtype_name
from .arrivals import Arrivals
from .folder import Folder, contents

METHOD = "fastgemm"


@register_quantization_config(METHOD)
class FastGemmConfig(QuantizationConfigMixin):
    """The arguments of `torch_gemm.convert`, as a `quantization_config` for `from_pretrained`."""

    def __init__(
        self,
        weight_dtype: torch.dtype | str | None = torch.float16,
        *,
        precision: str = "highest",
        filter: Filter | None = None,
        calibrate: Calibrate | None = None,
        tolerance: float | None = None,
    ) -> None:
        self.weight_dtype: Any = weight_dtype
        if isinstance(weight_dtype, str):
            self.weight_dtype = getattr(torch, weight_dtype, weight_dtype)
        check_arguments(self.weight_dtype, precision, calibrate, tolerance)
        self.quant_method = METHOD  # type: ignore[assignment]
        self.precision, self.filter = precision, filter
        self.calibrate, self.tolerance = calibrate, tolerance

    def to_dict(self) -> dict[str, Any]:
        """The functions are left out: what they decided is in the weights."""
        return {
            "quant_method": METHOD,
            "weight_dtype": self.weight_dtype and dtype_name(self.weight_dtype),
            "precision": self.precision,
            "requires": "import torch_gemm.hf",
        }

    @classmethod
    def from_dict(cls, config_dict: Any, return_unused_kwargs: bool = False, **kwargs: Any) -> Any:
        arguments = {name: config_dict[name] for name in ("weight_dtype", "precision")}
        return super().from_dict(arguments, return_unused_kwargs, **kwargs)

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and vars(other) == vars(self)


@register_quantizer(METHOD)
class FastGemmQuantizer(HfQuantizer):
    quantization_config: Any
    _arrivals: Arrivals | None = None
    _folder: Folder | None = None

    def validate_environment(self, *_: Any, device_map: Any = None, **__: Any) -> None:
        if isinstance(device_map, dict) and "disk" in device_map.values():
            raise ValueError("FastGemmConfig cannot offload weights to disk.")

    def _process_model_before_weight_loading(self, model: Any, **options: Any) -> None:
        config = self.quantization_config
        if self.pre_quantized:
            with torch.device("cpu"):  # the model is being built on the meta device
                self._folder = Folder(options["checkpoint_files"], model.config.dtype)
        elif config.calibrate is None:  # which must see the weights as they are
            self._arrivals = Arrivals(model, config.weight_dtype, config.filter)

    def param_needs_quantization(self, model: Any, param_name: str, **_: Any) -> bool:
        return self._arrivals is not None and self._arrivals.awaits(param_name)

    def get_quantize_ops(self) -> Any:
        return self._arrivals

    def update_weight_conversions(self, weight_conversions: Any, *_: Any) -> Any:
        return self._folder.converters() if self._folder else weight_conversions

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> Any:
        config = self.quantization_config
        if self._folder:
            self._folder.serve(model)
        else:
            options = {name: getattr(config, name) for name in ("filter", "calibrate", "tolerance")}
            if self._arrivals:
                self._arrivals.compress()
            convert(model, weight_dtype=config.weight_dtype, precision=config.precision, **options)
        self._arrivals = self._folder = None
        self.quantization_config = FastGemmConfig.from_dict(config.to_dict())
        model.config.quantization_config = self.quantization_config
        model.is_quantized = False  # or transformers would refuse to cast it, or to train it
        return model

    def get_state_dict_and_metadata(self, model: Any) -> Any:
        model._weight_conversions = []  # a compressed stack cannot be cut into its experts
        return contents(model)

    def _dequantize(self, model: nn.Module, dtype: torch.dtype | None = None) -> nn.Module:
        return revert(model).to(dtype)

    def is_serializable(self, *_: Any, **__: Any) -> bool:
        return True

    is_trainable = is_compileable = True  # type: ignore[assignment]
