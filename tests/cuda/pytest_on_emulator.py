"""Runs pytest with CPU tensors going to the CUDA backend. Arguments: its library, then pytest's."""

import sys

import gpu_only_ops  # noqa: F401
import pytest
import torch

import torch_gemm  # noqa: F401

torch.ops.load_library(sys.argv[1])
sys.exit(pytest.main(sys.argv[2:]))
