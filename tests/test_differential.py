"""Seeded random products against float64, over shapes, strides, types, epilogues and precisions.

TORCH_GEMM_CASES sets the number of cases for each path.
"""

import os
import random

import torch
from reference import DTYPES, LAYOUTS, Stored, assert_product, laid_out, ops, threads

from torch_gemm.formats import FORMATS
from torch_gemm.ops.activations import ACTIVATIONS
from torch_gemm.ops.layer_call import how

CASES = int(os.environ.get("TORCH_GEMM_CASES", "1000"))


class Case:
    def __init__(self, seed, device):
        self.random = random.Random(seed)
        self.device = device
        torch.manual_seed(seed)
        while True:
            self.m, self.n, self.k = self.size(9), self.size(9), self.size(12)
            if self.m * self.n * self.k < 2**23:
                break
        self.precision = self.random.choice(["highest", "high"])
        self.dtypes = self.random.choice([DTYPES, DTYPES, DTYPES[:1], DTYPES[2:]])

    def size(self, bits):
        power = 2 ** self.random.randint(0, bits)
        return self.random.choice([power - 1, power, power + 1, self.random.randint(1, 2 * power)])

    def tensor(self, *shape):
        values = torch.randn(shape).to(self.device, self.random.choice(self.dtypes))
        if len(shape) < 2:
            return values
        if self.random.random() < 0.05:
            return values[..., :1].expand(shape)
        return laid_out(values, self.random.choice(LAYOUTS))

    def weight(self):
        return self.tensor(self.n, self.k)

    def addend(self):
        m, n = self.m, self.n
        return self.tensor(*self.random.choice([(), (n,), (1, n), (m, 1), (m, n)]))

    def epilogue(self):
        return {
            "activation": self.random.choice([None, None, *ACTIVATIONS]),
            "residual": self.random.choice([None, self.addend()]),
        }

    def mm(self):
        a, b = self.tensor(self.m, self.k), self.tensor(self.k, self.n)
        out_dtype = self.random.choice([None, *DTYPES])
        got = ops.mm(a, b, out_dtype=out_dtype, precision=self.precision)
        assert got.dtype == (out_dtype or torch.promote_types(a.dtype, b.dtype))
        assert_product(got, a, b, precision=self.precision)

    def bmm(self):
        batch = self.random.randint(0, 5)
        a, b = self.tensor(batch, self.m, self.k), self.tensor(batch, self.k, self.n)
        assert_product(ops.bmm(a, b, precision=self.precision), a, b, precision=self.precision)

    def addmm(self):
        a, b, c = self.tensor(self.m, self.k), self.tensor(self.k, self.n), self.addend()
        options = {
            "alpha": self.random.choice([1, -0.5, 3]),
            "beta": self.random.choice([0, 1, -2.5]),
            "precision": self.precision,
        }
        if self.random.random() < 0.5:
            return assert_product(ops.addmm(c, a, b, **options), a, b, c=c, **options)
        out = laid_out(self.tensor(self.m, self.n).contiguous(), self.random.choice(LAYOUTS))
        c = self.random.choice([c, out])
        before = c.clone()
        ops._addmm_into(out, c, a, b, options["beta"], options["alpha"], self.precision)
        assert_product(out, a, b, c=before, **options)

    def linear(self):
        x, weight = self.tensor(self.m, self.k), self.weight()
        bias, epilogue = self.random.choice([None, self.tensor(self.n)]), self.epilogue()
        got = ops.linear(x, weight, bias, precision=self.precision, **epilogue)
        assert got.dtype == x.dtype
        assert_product(got, x, weight.T, c=bias, precision=self.precision, **epilogue)

    def store(self, weights):
        """The weights in one of the stored formats, and the precision that it is multiplied at."""
        format = self.random.choice(["int16", "panels"])
        stored = [Stored.of(weight, format) for weight in weights]
        return stored, FORMATS[format].precision_for(self.precision)

    def linear_stored(self):
        x, ((stored,), precision) = self.tensor(self.m, self.k), self.store([self.weight()])
        bias, epilogue = self.random.choice([None, self.tensor(self.n)]), self.epilogue()
        got = stored.linear(x, bias, precision=precision, **epilogue)
        assert_product(got, x, stored.decoded().T, c=bias, precision=precision, **epilogue)

    def window(self):
        (stored,), precision = self.store([self.weight()])
        top, bottom = sorted(self.random.randint(0, self.n) for _ in range(2))
        left, right = sorted(self.random.randint(0, self.k) for _ in range(2))
        top -= top % FORMATS[stored.format].units[0]
        part, backward = stored.decoded()[top:bottom, left:right], self.random.random() < 0.5
        b = part if backward else part.T
        x = self.tensor(self.m, len(b))
        window = [top, bottom, left, right]
        got = stored.linear(x, precision=precision, backward=backward, window=window)
        assert_product(got, x, b, precision=precision)

    def backward(self):
        grad, x = self.tensor(self.m, self.n), self.tensor(self.m, self.k)
        weight, precision = self.weight(), self.precision
        tensor, reading = weight, ()
        if self.random.random() < 0.6:
            (stored,), precision = self.store([weight])
            weight, (tensor, *reading) = stored.decoded(), stored.arguments
        like = self.random.choice(self.dtypes), self.random.random() < 0.5
        of_x, of_weight, of_bias = ops._backward(
            grad, tensor, how(precision, *reading), x, *like, True
        )
        assert_product(of_x, grad, weight, precision=precision)
        assert_product(of_weight, grad.T, x, precision=precision)
        if of_bias is not None:
            assert_product(of_bias[None], torch.ones(1, self.m), grad)

    def linear_shared(self):
        x = self.tensor(self.m, self.k)
        features = [self.n, self.size(8), self.size(6)]
        tensors = weights = [self.tensor(n, self.k).float().contiguous() for n in features]
        precision, formats = self.precision, ["dense"] * 3
        if self.device == "cpu" and self.random.random() < 0.5:
            stored, precision = self.store(weights)
            weights, tensors = [each.decoded() for each in stored], [each.tensor for each in stored]
            formats = [each.format for each in stored]
        biases, names = [self.tensor(self.n), None, self.tensor(features[2])], ["", "silu", ""]
        results = ops.linear_shared(x, tensors, formats, features, biases, names, precision)
        for got, weight, bias, name in zip(results, weights, biases, names, strict=True):
            assert_product(got, x, weight.T, c=bias, activation=name or None, precision=precision)


def test_random_products_keep_their_contracts(device):
    checks = [Case.mm, Case.bmm, Case.addmm, Case.linear, Case.linear, Case.linear_shared]
    checks += [Case.linear_stored, Case.linear_stored, Case.window, Case.backward] * (
        device == "cpu"
    )
    for seed in range(CASES):
        case = Case(seed, device)
        check = case.random.choice(checks)
        try:
            with threads(case.random.choice([1, 2])):
                check(case)
        except AssertionError as error:
            shape = f"m={case.m} n={case.n} k={case.k}"
            raise AssertionError(f"seed {seed}: {check.__name__} {shape}: {error}") from error
