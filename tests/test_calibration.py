"""convert's `calibrate` and `tolerance`."""

import copy
import gc

import pytest
import torch
from model_helpers import relative_error
from torch import nn

import torch_gemm
from torch_gemm.weight.store import Store

WIDTH = 256


class Block(nn.Module):
    def __init__(self, gain):
        super().__init__()
        self.up, self.down, self.gain = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH), gain

    def forward(self, x):
        return x + self.gain * self.down(self.up(x).relu())


def stack(count=12):
    """Its fourth block matters most."""
    return nn.Sequential(*(Block(10 if index == 3 else 0.1) for index in range(count)))


def formats(model):
    return [row.format for row in torch_gemm.summary(model).rows]


@pytest.mark.parametrize("weight_dtype", [torch.int8, torch.int4], ids=str)
def test_calibration_helps_on_other_inputs_of_the_same_kind(weight_dtype):
    layer, sizes = nn.Linear(512, 256, bias=False), 1 + 30 * (torch.arange(512) % 50 == 0)
    seen, unseen = torch.randn(2, 64, 512) * sizes
    errors = []
    for calibrate in (None, lambda model: model(seen)):
        ours = torch_gemm.convert(
            copy.deepcopy(layer), weight_dtype=weight_dtype, calibrate=calibrate
        )
        errors.append(relative_error(ours(unseen), layer(unseen)))
    assert errors[1] < 0.6 * errors[0]


def test_attention_modules_are_calibrated():
    layer, x = (
        nn.TransformerEncoderLayer(WIDTH, 4, WIDTH, batch_first=True),
        torch.randn(2, 9, WIDTH),
    )
    want = layer.eval()(x)
    torch_gemm.convert(layer.train(), weight_dtype=torch.int8, calibrate=lambda model: model(x))
    assert layer.training and set(formats(layer)) == {"int8"}
    assert relative_error(layer.eval()(x), want) < 1e-2


@pytest.mark.parametrize("tolerance", [0.5, 3e-2, 3e-3])
def test_a_tolerance_is_kept_and_reported(tolerance, capsys):
    model, x, runs = stack(), torch.randn(16, WIDTH), []
    want = model(x)

    def calibrate(model):
        runs.append(None)
        return {"hidden": (model(x),), "tokens": torch.arange(3)}

    torch_gemm.convert(model, weight_dtype=torch.int4, calibrate=calibrate, tolerance=tolerance)
    error = torch_gemm.summary(model).error
    assert error <= tolerance
    assert relative_error(model(x), want) == pytest.approx(error, rel=1e-3)
    assert len(runs) <= 30 and f"run {len(runs)}," in capsys.readouterr().err
    narrow, wide = {0.5: ("int4", "int4"), 3e-2: ("int4", "int8"), 3e-3: ("int8", "int16")}[
        tolerance
    ]
    assert formats(model)[6:8] == [wide, wide] and formats(model).count(narrow) >= 20


def test_a_tolerance_of_zero_gives_the_original_weights():
    model, x = stack(2), torch.randn(4, WIDTH)
    before = copy.deepcopy(model.state_dict())
    torch_gemm.convert(model, weight_dtype=torch.int4, calibrate=lambda m: m(x), tolerance=0)
    assert set(formats(model)) == {"float32"}
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("good_runs", [0, 1, 4])
def test_a_calibrate_that_raises_changes_nothing(good_runs):
    model, x, runs = stack(4), torch.randn(4, WIDTH), iter(range(good_runs))
    before, parameters = copy.deepcopy(model), list(model.parameters())

    def calibrate(model):
        if next(runs, None) is None:
            raise KeyboardInterrupt
        return model(x)

    with pytest.raises(KeyboardInterrupt):
        torch_gemm.convert(model, weight_dtype=torch.int4, calibrate=calibrate, tolerance=1e-2)
    for ours, stock in zip(model.modules(), before.modules(), strict=True):
        assert type(ours) is type(stock) and vars(ours).keys() == vars(stock).keys()
        assert ours.training and not ours._forward_pre_hooks
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))
    torch.testing.assert_close(model.state_dict(), before.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tolerance": 0.1}, "needs calibrate"),
        ({"calibrate": torch.ones(3)}, "must be a function"),
        ({"calibrate": print, "tolerance": -1}, "at least 0"),
        ({"calibrate": print, "tolerance": float("nan")}, "at least 0"),
        ({"calibrate": lambda model: None}, "ran no converted layer"),
        ({"calibrate": lambda m: m(torch.ones(WIDTH)).argmax(), "tolerance": 1}, "floating-point"),
    ],
)
def test_bad_options(options, message):
    model = stack(1)
    with pytest.raises((TypeError, ValueError), match=message):
        torch_gemm.convert(model, weight_dtype=torch.int8, **options)
    assert type(model[0].up) is nn.Linear


def test_the_search_holds_less_than_a_second_copy_of_the_weights():
    model, x, sizes = stack(2), torch.randn(4, WIDTH), []
    gc.collect()
    earlier = [each for each in gc.get_objects() if type(each) is Store]

    def calibrate(model):
        stores = {each for each in gc.get_objects() if type(each) is Store} - {*earlier}
        sizes.append(sum(store.current()[1].nbytes for store in stores))
        return model(x)

    torch_gemm.convert(model, weight_dtype=torch.int4, calibrate=calibrate, tolerance=1e-6)
    assert 0 < max(sizes) < 0.8 * torch_gemm.summary(model).bytes_before
