"""A model and the inputs that `bench` runs it on."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

TEXT = (
    "The harbour was quiet before dawn, and the first ferry had not yet left the northern pier. "
    "Maria checked the tide table twice, because a mistake of twenty minutes would leave the boat "
    "on the sand until evening. Her brother, who had sold the family's bakery in 1998, kept the "
    "accounts in a green notebook and trusted no computer with them. Meanwhile the town council "
    "argued about a new bridge: engineers said it would cost $14 million, shopkeepers said it "
    "would pay for itself, and the fishermen asked why nobody had measured the current. By noon "
    "the wind had turned to the west. Rain swept over the hills, the market closed early, and the "
    "children ran home along the wall, shouting that a whale had been seen beyond the lighthouse. "
)
NEW_TOKENS = 32


@dataclass
class Case:
    name: str
    run: Callable[[Any], Tensor]
    # The tokens that a run handles, where speed is told in tokens a second.
    tokens: int | None = None
    # False for sampled tokens, which differ altogether once one of them does.
    comparable: bool = True


@dataclass
class Workload:
    name: str
    model: nn.Module
    cases: list[Case]
    device: str


def builtin_workload(dtype: torch.dtype | None, device: str) -> Workload:
    layer = nn.TransformerEncoderLayer(768, 12, 3072, activation="gelu", batch_first=True)
    model = nn.TransformerEncoder(layer, 12).to(device, dtype).eval()

    def case(batch: int, length: int) -> Case:
        x = torch.randn(batch, length, 768, dtype=dtype, device=device)
        return Case(f"{batch}x{length} tokens", lambda model: model(x))

    sizes = [(1, 1), (1, 16), (1, 128), (4, 128)]
    return Workload("a BERT-sized torch.nn encoder", model, [case(*size) for size in sizes], device)


def pretrained_workload(name: str, dtype: torch.dtype | None, device: str = "cpu") -> Workload:
    """`name` is a Hugging Face model name or a folder. Text is real; images and sound are noise."""
    import transformers

    transformers.logging.set_verbosity_error()  # or `generate` warns at every call
    config = transformers.AutoConfig.from_pretrained(name)
    declared = getattr(transformers, (config.architectures or [""])[0], None)
    generates = declared is not None and declared.can_generate()
    loader: Any = declared if generates else transformers.AutoModel
    model = loader.from_pretrained(name, dtype=dtype or "auto").to(device).eval()
    if model.main_input_name == "input_ids":
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        inputs = _text_inputs(torch.tensor(tokenizer(TEXT * 10, verbose=False).input_ids))
    else:
        inputs = _signal_inputs(model)
    inputs = {label: x.to(device) for label, x in inputs.items()}
    cases = [_forward_case(model, label, x) for label, x in inputs.items()]
    if generates:
        batches = {len(x): x for x in reversed(inputs.values())}
        cases += [_decoding_case(model, batches[size]) for size in sorted(batches)]
    return Workload(name, model, cases, device)


def _text_inputs(ids: Tensor) -> dict[str, Tensor]:
    return {
        f"{batch}x{length} tokens": ids[torch.arange(batch * length) % len(ids)].view(batch, -1)
        for batch, length in [(1, 16), (1, 128), (8, 128)]
    }


def _signal_inputs(model: Any) -> dict[str, Tensor]:
    config = getattr(model.config, "encoder", model.config)
    shape: tuple[int, ...]
    if model.main_input_name == "pixel_values":
        size = getattr(config, "image_size", 224)
        sides = (size, size) if isinstance(size, int) else tuple(size)
        unit, shape = "image", (getattr(config, "num_channels", 3), *sides)
    elif model.main_input_name == "input_features" and hasattr(config, "num_mel_bins"):
        unit, shape = "clip", (config.num_mel_bins, 2 * config.max_source_positions)
    elif model.main_input_name == "input_values":
        unit, shape = "clip", (3 * 16000,)
    else:
        raise ValueError(f"bench cannot make an input called '{model.main_input_name}'")
    many = 8 if unit == "image" else 2
    return {
        label: torch.randn(batch, *shape, dtype=model.dtype)
        for batch, label in [(1, f"1 {unit}"), (many, f"{many} {unit}s")]
    }


def _forward_case(model: Any, label: str, x: Tensor) -> Case:
    inputs = {model.main_input_name: x}
    is_text = model.main_input_name == "input_ids"
    if model.config.is_encoder_decoder and (is_text or model.can_generate()):
        start = torch.ones(len(x), 4, dtype=torch.long, device=x.device)
        inputs["decoder_input_ids"] = x if is_text else start
    tokens = x.numel() if is_text and model.can_generate() else None
    return Case(f"prompt, {label}" if tokens else label, lambda model: model(**inputs)[0], tokens)


def _decoding_case(model: Any, x: Tensor) -> Case:
    options: dict[str, Any] = {"do_sample": False, "num_beams": 1, "pad_token_id": 0}
    options |= {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
    if model.main_input_name == "input_ids":
        x = x[:, :8]
        options["attention_mask"] = torch.ones_like(x)
    name = f"decoding, batch {len(x)}"
    return Case(name, lambda model: model.generate(x, **options), len(x) * NEW_TOKENS, False)
