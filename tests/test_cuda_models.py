"""Converted models on a real GPU."""

import io

import pytest
import torch
from model_helpers import TiedModel, all_formats, assert_near, converted_copy, rounding_inputs

import torch_gemm

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@all_formats
def test_to_the_gpu_and_back(weight_dtype):
    model, tokens = converted_copy(TiedModel(), weight_dtype), torch.arange(6)
    want, before = model(tokens), torch_gemm.summary(model)
    model.cuda()
    assert model.head.weight is model.embedding.weight
    assert all(not row.format.startswith("int") for row in torch_gemm.summary(model).rows)
    assert_near(model(tokens.cuda()).cpu(), want, weight_dtype)
    after = torch_gemm.summary(model.cpu())
    assert (after == before) != bool(rounding_inputs(weight_dtype))  # they must not round twice
    assert_near(model(tokens), want, weight_dtype)


@all_formats
def test_a_pickle_from_the_cpu_opens_on_the_gpu(weight_dtype):
    model, tokens, file = converted_copy(TiedModel(), weight_dtype), torch.arange(6), io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    loaded = torch.load(file, map_location="cuda", weights_only=False)
    assert_near(loaded(tokens.cuda()).cpu(), model(tokens), weight_dtype)
