"""convert and revert."""

import contextlib
import warnings
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from ..formats import ORIGINAL
from ..nn.converted import Request, check_options, fulfil
from ..weight import memory
from ..weight.parameter import format_of, thaw
from . import calibration
from .choices import Choice, Filter, choose, why_none
from .search import Trials, search
from .serving import serve, unserve, update_parents
from .slots import check_model


def convert(
    model: nn.Module,
    *,
    weight_dtype: torch.dtype | None = torch.float16,
    precision: str = "highest",
    filter: Filter | None = None,
    calibrate: calibration.Calibrate | None = None,
    tolerance: float | None = None,
) -> nn.Module:
    """Moves the Linear, Conv1D, attention, embedding and expert layers to our kernels, in place.

    Args:
        weight_dtype: float16, bfloat16, int16, int8 or int4: how weights are stored, until they are
            written to. None keeps them as they are.
        precision: "highest", or "high" to permit the error of TF32. The integer formats have a
            precision of their own.
        filter: called as filter(name, layer). A layer for which it is false is left as it is.
        calibrate: called as calibrate(model), to run it on typical inputs and return its output.
            int8 and int4 then round to suit those inputs.
        tolerance: the most that this output may move, in norm. The weights that matter most are
            then widened, and `weight_dtype` is the narrowest format allowed.

    `summary(model)` tells what was done, and `revert(model)` undoes it.
    """
    check_model("convert", model)
    check_arguments(weight_dtype, precision, calibrate, tolerance)
    choices, error = choose(model, filter), None
    if not choices:
        warnings.warn(f"convert serves no layer of this model: {why_none(model)}.", stacklevel=2)
    for choice in choices:
        choice.ask_for(weight_dtype)
    if calibrate and choices:
        with _on_trial(model, choices):
            error = _calibrate(model, choices, calibrate, tolerance, weight_dtype, precision)
        if error is not None and not any(choice.weight_dtype for choice in choices):
            precision = "highest"

    heap = memory.Heap()
    for choice in choices:
        request = Request(
            weight_dtype=choice.weight_dtype,
            tied=len(choice.slots) > 1,
            hints=choice.hints,
            reason=choice.note,
            error=error,
        )
        if not choice.must_stay or weight_dtype is None:
            fulfil(request, choice.weight, choice.transposed)
        compressed = format_of(choice.weight) is not ORIGINAL
        heap.freed(compressed * choice.weight.numel() * choice.weight.element_size())
        for module, name in choice.slots if compressed and not choice.must_stay else choice.served:
            serve(module, precision)
            vars(module)["_fastgemm_requests"][name] = request
    update_parents(model)
    return model


def revert(model: nn.Module) -> nn.Module:
    """Gives the layers of `model` their original types and ordinary weights again, in place.

    The weights keep the values they were rounded to.
    """
    check_model("revert", model)
    for parameter in model.parameters():
        thaw(parameter)
    for module in model.modules():
        unserve(module)
    update_parents(model)
    return model


def check_arguments(
    weight_dtype: torch.dtype | None, precision: str, calibrate: object, tolerance: float | None
) -> None:
    check_options(weight_dtype, precision)
    if calibrate is not None and not callable(calibrate):
        raise TypeError(
            f"calibrate must be a function of the model, not {type(calibrate).__name__}"
        )
    if tolerance is not None and calibrate is None:
        raise ValueError("tolerance needs calibrate, whose output it is measured on")
    if tolerance is not None and not (isinstance(tolerance, int | float) and tolerance >= 0):
        raise ValueError(f"tolerance must be a number of at least 0, not {tolerance!r}")


def _calibrate(
    model: nn.Module,
    choices: list[Choice],
    calibrate: calibration.Calibrate,
    tolerance: float | None,
    weight_dtype: torch.dtype | None,
    precision: str,
) -> float | None:
    """Completes the choices. With a tolerance, returns the error that they come to."""

    def run() -> list[Tensor]:
        update_parents(model)  # as they will be with the weights of this run
        return calibration.run(model, calibrate)

    with calibration.observing(choices) as seen:
        reference = run()
    if not any(inputs.rows for inputs in seen.values()):
        raise ValueError(
            "calibrate ran no converted layer. It must call the model that it is given."
        )
    for choice, inputs in seen.items():
        choice.hints["inputs"] = inputs.sizes()
    if tolerance is None:
        return None
    if not reference:
        raise ValueError("With a tolerance, calibrate must return a floating-point output.")
    for choice in choices:
        for module, _ in choice.served:
            serve(module, precision)
    work = {choice: inputs.rows * choice.weight.numel() for choice, inputs in seen.items()}
    return search(Trials(run, reference), work, weight_dtype, tolerance)


@contextlib.contextmanager
def _on_trial(model: nn.Module, choices: list[Choice]) -> Iterator[None]:
    """The layers run on our kernels, and are afterwards what they were before."""
    layers = {module for choice in choices for module, _ in choice.served}
    before = {layer: vars(layer).get("_fastgemm_precision") for layer in layers}
    try:
        for layer in layers:
            serve(layer, "highest")
        update_parents(model)
        yield
    finally:
        for layer, precision in before.items():
            serve(layer, precision) if precision else unserve(layer)
        update_parents(model)
