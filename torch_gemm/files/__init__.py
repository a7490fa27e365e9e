"""A model's weights in a safetensors file, as they are stored. docs/formats.md describes it."""
