"""All that knows transformers. Importing it lets `from_pretrained` read our compressed folders."""

from .quantizer import FastGemmConfig

__all__ = ["FastGemmConfig"]
