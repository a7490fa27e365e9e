"""The error of int8 and int4 on pretrained models, beside llama.cpp's arithmetic, simulated."""

import argparse
import copy
from collections.abc import Callable

import torch
import transformers
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

import torch_gemm
from torch_gemm.cli.bench import progress, relative_error

from .report import Record, parse_options, write_report
from .samples import images, tokens

MODELS = {
    "google-bert/bert-base-uncased": "AutoModel",
    "sentence-transformers/all-MiniLM-L6-v2": "AutoModel",
    "google/flan-t5-small": "T5EncoderModel",
    "google/vit-base-patch16-224": "AutoModel",
    "openai-community/gpt2": "AutoModelForCausalLM",
    "HuggingFaceTB/SmolLM2-135M-Instruct": "AutoModelForCausalLM",
}


def q8_0(values: Tensor) -> Tensor:
    blocks = values.unflatten(-1, (-1, 32))
    step = (blocks.abs().amax(-1, keepdim=True) / 127).clamp(min=1e-30)
    return ((blocks / step).round() * step.half()).flatten(-2)


def q4_0(values: Tensor) -> Tensor:
    blocks = values.unflatten(-1, (-1, 32))
    step = blocks.gather(-1, blocks.abs().argmax(-1, keepdim=True)) / -8
    return ((blocks / step).nan_to_num(0).round().clamp(-8, 7) * step.half()).flatten(-2)


def simulated(model: nn.Module, round_weight: Callable[[Tensor], Tensor]) -> nn.Module:
    """Inputs are rounded to Q8_0 as well, as llama.cpp's kernels do. A head's weight takes Q8_0."""
    model = copy.deepcopy(model)
    head = model.get_output_embeddings()
    for layer in model.modules():
        if isinstance(layer, nn.Linear | Conv1D):
            rows = layer.weight.T if isinstance(layer, Conv1D) else layer.weight
            rows.copy_((q8_0 if layer is head else round_weight)(rows))
            layer.register_forward_pre_hook(lambda _, inputs: q8_0(inputs[0]))
    return model


def divergence(got: Tensor, want: Tensor) -> float:
    """Kullback and Leibler's, for each token."""
    got, want = got.double().log_softmax(-1), want.double().log_softmax(-1)
    return float((want.exp() * (want - got)).sum(-1).mean())


def measure(name: str) -> Record:
    model = getattr(transformers, MODELS[name]).from_pretrained(name, dtype=torch.float32).eval()
    seen, unseen = (
        tokens(name, purpose)
        if model.main_input_name == "input_ids"
        else images(purpose, model.config.image_size)
        for purpose in ("calibration", "test")
    )
    distance, want = divergence if model.can_generate() else relative_error, model(unseen)[0]
    errors = {}
    for format, theirs in (("int8", q8_0), ("int4", q4_0)):
        for label, calibrate in ((format, None), (f"{format}, calibrated", lambda m: m(seen))):
            options = {"weight_dtype": getattr(torch, format), "calibrate": calibrate}
            ours = torch_gemm.convert(copy.deepcopy(model), **options)
            errors[label] = distance(ours(unseen)[0], want)
        errors[theirs.__name__.upper()] = distance(simulated(model, theirs)(unseen)[0], want)
    progress(f"{name}: {errors}")
    return {"model": name.split("/")[-1], "is_kl": model.can_generate(), "errors": errors}


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    options = parse_options(parser)
    records = [measure(name) for name in options.models]
    rows = [
        [r["model"], "KL" if r["is_kl"] else "norm", *(f"{e:.4f}" for e in r["errors"].values())]
        for r in records
    ]
    write_report(options.output, "accuracy", records, (["", "", *records[0]["errors"]], rows))


if __name__ == "__main__":
    main()
