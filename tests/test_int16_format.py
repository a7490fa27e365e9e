"""The int16 weight, which pickles and exported models store."""

import hashlib

import numpy as np
import pytest
import torch
from reference import DTYPES, LAYOUTS, Stored, laid_out, ops


def encoded(weight):
    return ops._encode(weight, "int16")


def rounded(weight):
    return Stored.of(weight, "int16").decoded()


def uneven_weight(n=37, k=2301):
    weight = (torch.arange(n * k) * 7919 % 1009 - 504.0).view(n, k) / 1024
    weight[:, 5] /= 2**10
    weight[:, 300] *= 2**6
    return weight


def test_version_1_is_laid_out_as_the_docs_say():
    weight = uneven_weight()
    stored = encoded(weight)
    raw, groups, pairs, blocks = stored.numpy().tobytes(), 3, 1151, 9
    assert raw[:8] == b"FG16\x01\0\0\0"
    assert np.frombuffer(raw, "<i8", 3, 8).tolist() == [37, 2301, 1]
    values = np.frombuffer(raw, "<i2", groups * pairs * 32, 64)
    floats = np.frombuffer(raw, "<f4", offset=64 + values.nbytes)
    scales, balance, spreads = np.split(floats, np.cumsum([groups * blocks * 16, 2301]))
    assert len(spreads) == groups * 2 * 9
    values = values.reshape(groups, pairs, 16, 2).transpose(0, 2, 1, 3).reshape(48, -1)
    scales = scales.reshape(groups, blocks, 16).transpose(0, 2, 1).reshape(48, -1).repeat(256, 1)
    decoded = values[:37, :2301] * scales[:37, :2301] * balance
    assert torch.equal(torch.from_numpy(decoded), rounded(weight))
    # Stored weights carry their guard summaries, so a change to these bytes needs a new version.
    assert hashlib.sha256(raw).hexdigest()[:16] == "16e200f80758fc59"


@pytest.mark.parametrize("scale", [1e-30, 1, 1e25])
def test_every_row_and_column_keeps_its_precision(scale):
    weight = torch.randn(200, 700) * 10 ** torch.randn(200, 1) * 10 ** torch.randn(700) * scale
    error = (rounded(weight) - weight).double()
    for dim in (0, 1):
        assert (error.norm(dim=dim) < 1e-3 * weight.double().norm(dim=dim)).all()


def test_a_weight_does_not_drift_through_checkpoints():
    stored = rounded(torch.randn(500, 1000))
    assert torch.equal(rounded(stored), stored)


@pytest.mark.parametrize("dtype", DTYPES)
def test_encoding_depends_on_the_values_alone(isa, dtype):
    weight = torch.randn(33, 301).to(dtype)
    wanted = encoded(weight.float())
    for layout in LAYOUTS:
        assert torch.equal(encoded(laid_out(weight, layout)), wanted)


def test_it_takes_about_two_bytes_an_element():
    assert encoded(torch.randn(768, 768)).nbytes < 2.03 * 768 * 768
