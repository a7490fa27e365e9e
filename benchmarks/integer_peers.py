"""Other libraries' int8 Linear layers: int8 weights with a scale a row, and fp32 in and out."""

import warnings
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from .engines import installed_engines
from .peers import Call, each

warnings.filterwarnings("ignore", ".*(quantize_per_|quantized tensor).*")  # deprecations


@lru_cache(maxsize=2048)
def _rounded(layer: nn.Linear) -> tuple[Tensor, Tensor]:
    scales = layer.weight.abs().amax(1) / 127
    return (layer.weight / scales[:, None]).round().to(torch.int8), scales


def _dynamic(engine: str, x: Tensor, layers: list[nn.Linear]) -> Call:
    """As quantize_dynamic runs it, but with all 8 bits of the input."""
    torch.backends.quantized.engine = engine

    def prepared(layer: nn.Linear) -> Any:
        scales = _rounded(layer)[1].double()
        weight = torch.quantize_per_channel(layer.weight, scales, 0 * scales.long(), 0, torch.qint8)
        return torch.ops.quantized.linear_prepack(weight, layer.bias)

    return each(partial(torch.ops.quantized.linear_dynamic.default, x), map(prepared, layers))


def _onednn_static(x: Tensor, step: float, layers: list[nn.Linear]) -> Call:
    """The op that Inductor uses, with the input's scale known beforehand."""
    onednn, zeros = torch.ops.onednn, torch.zeros(layers[0].out_features, dtype=torch.int64)

    def call(prepared: Any) -> Tensor:
        weight, scales, bias = prepared
        bytes_ = torch.quantize_per_tensor(x, step, 128, torch.quint8).int_repr()
        options = 1.0, 0, torch.float32, "none", [], ""
        return onednn.qlinear_pointwise.default(
            bytes_, step, 128, weight, scales, zeros, bias, *options
        )

    def prepare(layer: nn.Linear) -> Any:
        values, scales = _rounded(layer)
        return onednn.qlinear_prepack(values, list(x.shape)), scales, layer.bias.detach()

    return each(call, map(prepare, layers))


def _onnx_model(layers: list[nn.Linear], step: float | None) -> bytes:
    """One graph for all layers: with ONNX Runtime's dynamic op, or static if `step` is given."""
    import numpy as np
    from onnx import TensorProto, helper, numpy_helper

    def value(name: str, cols: int) -> Any:
        return helper.make_tensor_value_info(name, TensorProto.FLOAT, ["rows", cols])

    node, nodes, constants = helper.make_node, [], {}
    for i, layer in enumerate(layers):
        values, scales = _rounded(layer)
        constants |= {
            f"w{i}": values.T.numpy(),
            f"s{i}": scales.numpy(),
            f"b{i}": layer.bias.numpy(),
        }
        if step is None:
            operands = ["x", f"w{i}", f"s{i}", "", f"b{i}"]
            nodes.append(node("DynamicQuantizeMatMul", operands, [f"y{i}"], domain="com.microsoft"))
            continue
        # Each layer has a step of its own, or the engine would round the input once for all.
        constants |= {f"step{i}": np.float32(step * (1 + i * 1e-5)), f"zero{i}": np.uint8(128)}
        nodes += [
            node("QuantizeLinear", ["x", f"step{i}", f"zero{i}"], [f"q{i}"]),
            node("DequantizeLinear", [f"q{i}", f"step{i}", f"zero{i}"], [f"x{i}"]),
            node("DequantizeLinear", [f"w{i}", f"s{i}"], [f"d{i}"], axis=1),
            node("MatMul", [f"x{i}", f"d{i}"], [f"p{i}"]),
            node("Add", [f"p{i}", f"b{i}"], [f"y{i}"]),
        ]
    graph = helper.make_graph(
        nodes,
        "layers",
        [value("x", layers[0].in_features)],
        [value(f"y{i}", layer.out_features) for i, layer in enumerate(layers)],
        [numpy_helper.from_array(np.asarray(array), name) for name, array in constants.items()],
    )
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=9).SerializeToString()


def integer_peers(x: Tensor, layers: list[nn.Linear], without: list[str]) -> dict[str, Call]:
    """The installed ones. Each call applies every layer to x."""
    step, supported = float(x.abs().max()) / 127, torch.backends.quantized.supported_engines
    makers = {}
    if "fbgemm" in supported:
        makers["FBGEMM"] = partial(_dynamic, "fbgemm", x, layers)
    if "onednn" in supported:
        makers["oneDNN, dynamic"] = partial(_dynamic, "onednn", x, layers)
        makers["oneDNN, static"] = partial(_onednn_static, x, step, layers)
    for name, load in installed_engines().items():
        static = step if name == "OpenVINO" else None
        makers[name] = lambda load=load, static=static: partial(
            load(_onnx_model(layers, static), x.shape), x.numpy()
        )
    return {name: make() for name, make in makers.items() if name not in without}
