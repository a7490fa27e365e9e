"""ONNX Runtime and OpenVINO, where they are installed. Unless told otherwise they keep to fp32."""

import importlib.util
import os
from collections.abc import Callable, Sequence

import numpy as np
import torch

# Takes the model's one input and returns its last output.
Engine = Callable[[np.ndarray], np.ndarray]


def installed(package: str) -> bool:
    return importlib.util.find_spec(package) is not None


def onnx_runtime_engine(model: bytes, shape: Sequence[int]) -> Engine:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_free_dimension_override_by_name("rows", shape[0])
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    name = session.get_inputs()[0].name
    return lambda x: session.run(None, {name: x})[-1]


def openvino_engine(
    model: bytes, shape: Sequence[int], fp32: bool = True, prepare: Callable = lambda graph: graph
) -> Engine:
    import openvino

    core, config = openvino.Core(), {"INFERENCE_NUM_THREADS": torch.get_num_threads()}
    config |= {"INFERENCE_PRECISION_HINT": "f32"} if fp32 else {}
    graph = core.read_model(model)
    graph.reshape(list(shape))
    request = core.compile_model(prepare(graph), "CPU", config).create_infer_request()
    return lambda x: list(request.infer([x], share_inputs=True, share_outputs=True).values())[-1]


def installed_engines() -> dict[str, Callable[[bytes, Sequence[int]], Engine]]:
    """Each loads a serialized ONNX model, for an input of exactly that shape."""
    known = {
        "ONNX Runtime": ("onnxruntime", onnx_runtime_engine),
        "OpenVINO": ("openvino", openvino_engine),
    }
    return {
        name: load
        for name, (package, load) in known.items()
        if installed(package) and installed("onnx")
    }
