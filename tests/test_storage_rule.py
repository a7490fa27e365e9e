"""Compression is only storage: a converted model does what a stock twin does with its values."""

import copy
import io
import pickle
import random
import threading

import pytest
import torch
from model_helpers import ERROR, FROZEN, is_compressed, relative_error
from torch import nn

import torch_gemm

WIDTH = 256


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(128, WIDTH)
        self.hidden = nn.Linear(WIDTH, WIDTH)
        self.head = nn.Linear(WIDTH, 128, bias=False)
        self.head.weight = self.embedding.weight

    def forward(self, tokens):
        return self.head(self.hidden(self.embedding(tokens)))


class Side:
    """One of the two models, and what a user's program holds of it."""

    def __init__(self, model):
        self.model, self.views = model, []
        self.parameters = list(model.parameters())
        self.optimizer = torch.optim.SGD(self.parameters, lr=2**-6)

    def weight(self, draw):
        return draw.choice([self.model.hidden, self.model.head]).weight

    def view(self, draw):
        return draw.choice([self.weight(draw).data, *self.views])


TOKENS = torch.arange(0, 128, 9)
SOURCES = [
    lambda side, draw: side.weight(draw).data,
    lambda side, draw: side.weight(draw).detach(),
    lambda side, draw: side.model.state_dict()[draw.choice(["hidden.weight", "head.weight"])],
    Side.view,
]
VIEWS = [
    lambda t: t,
    lambda t: t.transpose(0, -1),
    lambda t: t[len(t) // 3 :],
    lambda t: t[..., ::2],
    lambda t: t[None].flatten(0, 1),
    lambda t: t.chunk(2)[-1],
    lambda t: t[0] if t.dim() > 1 else t,
]
WRITES = [
    lambda t: t.mul_(1),
    lambda t: t.mul_(-0.75),
    lambda t: t.add_(1e-6),
    lambda t: t.copy_(t.flip(0)),
    lambda t: t[0].fill_(0.125),
    lambda t: t.__setitem__(torch.tensor([0]), 0.01),
    lambda t: torch.neg(t.clone(), out=t),
    lambda t: torch._foreach_mul_([t], 0.5),
    lambda t: t.dtype == torch.float32 and t.numpy().__imul__(0.5),
]


def take_view(side, draw):
    side.views.append(draw.choice(VIEWS)(draw.choice(SOURCES)(side, draw)))


def drop_views(side, draw):
    side.views = draw.sample(side.views, len(side.views) // 2)


def write(side, draw):
    with draw.choice([torch.no_grad, torch.inference_mode])():
        draw.choice(WRITES)(side.view(draw))


def write_from_a_thread(side, draw):
    thread = threading.Thread(target=draw.choice(WRITES), args=(side.view(draw),))
    thread.start()
    thread.join()


def assign_data(side, draw):
    weight = side.weight(draw)
    old = weight.data
    weight.data = torch.full_like(old, 0.01)
    if draw.random() < 0.7:
        weight.data = old
    else:
        weight.data.copy_(old.flip(0))


def toggle_training(side, draw):
    side.weight(draw).requires_grad_(draw.random() < 0.6)


def step(side, draw):
    for parameter in side.parameters:
        if parameter.requires_grad:
            parameter.grad = torch.full_like(parameter, draw.choice([0, 2**-7]))
    side.optimizer.step()
    side.optimizer.zero_grad()


def cast(side, draw):
    side.model.to(draw.choice([torch.float32, torch.float64])).float()


def save_and_load_elsewhere(side, draw):
    file, stock = io.BytesIO(), Model()
    torch.save(side.model.state_dict(), file)
    stock.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    assert all(map(torch.equal, stock.parameters(), side.parameters))


def copy_model(side, draw):
    clone = draw.choice([copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
    side.__init__(clone(side.model))


SAME_ON_BOTH = [take_view, take_view, write, write, write_from_a_thread, drop_views, assign_data]
SAME_ON_BOTH += [toggle_training, step, cast, save_and_load_elsewhere, copy_model]


def round_twin(ours, twin, weight_dtype):
    """For the steps that compress. They alone may move the values, and only so far."""
    for got, want in zip(ours.parameters, twin.parameters, strict=True):
        assert relative_error(got, want) <= ERROR[weight_dtype]
        want.data.copy_(got)


def convert(ours, twin, weight_dtype):
    # As `half()` does, compressing an ordinary parameter leaves its earlier views behind.
    if any(type(weight) is nn.Parameter for weight in ours.parameters if weight.dim() == 2):
        ours.views, twin.views = [], []
    torch_gemm.convert(ours.model, weight_dtype=weight_dtype)
    round_twin(ours, twin, weight_dtype)


def load(ours, twin, weight_dtype):
    if any(type(weight) is nn.Parameter for weight in ours.parameters if weight.dim() == 2):
        ours.views, twin.views = [], []
    state = Model().state_dict()
    for side in (ours, twin):
        side.model.load_state_dict(state)
    round_twin(ours, twin, weight_dtype)
    assert is_compressed(ours.model) or type(ours.model.hidden) is nn.Linear


def revert(ours, twin, weight_dtype):
    torch_gemm.revert(ours.model)


def compare(ours, twin, weight_dtype):
    assert all(a is b for a, b in zip(ours.model.parameters(), ours.parameters, strict=True))
    for got, want in zip(ours.parameters + ours.views, twin.parameters + twin.views, strict=True):
        assert (got.dtype, got.requires_grad) == (want.dtype, want.requires_grad)
        assert torch.equal(got, want)
    outcomes = []
    for side in (ours, twin):
        result, trained = side.model(TOKENS), [p for p in side.parameters if p.requires_grad]
        seed = torch.arange(result.numel()).view_as(result).cos()
        outcomes.append((result, *torch.autograd.grad(result, trained, seed)))
    allowed = {"int8": 5e-2, "int4": 5e-2, "int16": 1e-3}.get(str(weight_dtype)[6:], 1e-5)
    for got, want in zip(*outcomes, strict=True):
        assert relative_error(got, want) <= allowed


@pytest.mark.parametrize("weight_dtype", FROZEN, ids=str)
@pytest.mark.parametrize("seed", range(12))
def test_random_programs(weight_dtype, seed):
    torch.manual_seed(seed)
    draw, stock, history = random.Random(seed), Model(), []
    ours, twin = Side(copy.deepcopy(stock)), Side(stock)
    convert(ours, twin, weight_dtype)
    assert is_compressed(ours.model)
    for _ in range(40):
        action = draw.choice([*SAME_ON_BOTH, convert, convert, load, load, revert])
        history.append(action.__name__)
        if action in SAME_ON_BOTH:
            choices = draw.random()
            for side in (ours, twin):
                action(side, random.Random(choices))
        else:
            action(ours, twin, weight_dtype)
        try:
            compare(ours, twin, weight_dtype)
        except AssertionError as error:
            raise AssertionError(f"after {history}") from error
