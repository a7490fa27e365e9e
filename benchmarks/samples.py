"""Real text and photographs that need no download, in two sets: to calibrate on and to test on."""

from pydoc_data.topics import topics

import torch
import transformers
from torch import Tensor

from torch_gemm.cli.workloads import TEXT

TEXTS = {
    "calibration": [topics[name] for name in ("import", "strings", "types", "specialnames")],
    "test": [TEXT * 2, *(topics[name] for name in ("objects", "execmodel", "comparisons"))],
}
PHOTOGRAPHS = {
    "calibration": ["immunohistochemistry", "hubble_deep_field", "retina"],
    "test": ["astronaut", "coffee", "chelsea", "rocket"],
}


def tokens(model_name: str, purpose: str, batch: int = 4, length: int = 128) -> Tensor:
    """Each row is a passage of its own, with the model's special tokens."""
    tokenizer, texts = transformers.AutoTokenizer.from_pretrained(model_name), TEXTS[purpose]
    passages = [texts[row % 4].split()[row // 4 * 20 :][: 2 * length] for row in range(batch)]
    encoded = tokenizer(list(map(" ".join, passages)), truncation=True, max_length=length)
    return torch.tensor(encoded.input_ids)


def images(purpose: str, size: int) -> Tensor:
    """From scikit-image's sample data, scaled to [-1, 1]."""
    import skimage.data

    pixels = (torch.tensor(getattr(skimage.data, name)()) for name in PHOTOGRAPHS[purpose])
    scaled = (each.permute(2, 0, 1)[None] / 127.5 - 1 for each in pixels)
    resize = torch.nn.functional.interpolate
    return torch.cat([resize(x, (size, size), mode="bilinear", antialias=True) for x in scaled])
