"""Compressed weights: their values, their views, and the parameters that hold them."""
