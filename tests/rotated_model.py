"""The int8 and int4 formats as docs/formats.md describes them, read in NumPy."""

from typing import NamedTuple

import numpy as np
import torch

LEVELS = np.array([0, 42, 64, 79, 91, 102, 112, 121, 130, 139, 149, 159, 170, 183, 201, 230])


def round_up(value, unit):
    return -(-value // unit) * unit


def signs():
    state, found = 1, []
    for _ in range(512):
        state = (state * 1664525 + 1013904223) % 2**32
        found.append(-1 if state >> 31 else 1)
    return np.array(found)


def blocks(length):
    """The columns and the matrix of each step of the rotation of a padded chunk."""
    size, hadamard, sign = min(256, 1 << length.bit_length() - 1), np.ones((1, 1)), signs()
    while len(hadamard) < size:
        hadamard = np.block([[hadamard, hadamard], [hadamard, -hadamard]]) / 2**0.5
    for first in range(0, length - size + 1, size):
        yield slice(first, first + size), sign[:size, None] * hadamard
    if length % size:
        yield slice(length - size, length), sign[256 : 256 + size, None] * hadamard


def rotated(rows, back=False):
    rows, steps = rows.copy(), list(blocks(rows.shape[1]))
    for columns, matrix in reversed(steps) if back else steps:
        rows[:, columns] = rows[:, columns] @ (matrix.T if back else matrix)
    return rows


def trellis(packed):
    """[words, features, 4] bytes of nibbles as [2 * words, features, 4] levels."""
    nibbles = np.stack([packed & 15, packed >> 4], 1).reshape(-1, *packed.shape[1:])
    mirrored = np.zeros((len(nibbles) + 1, *packed.shape[1:]), bool)
    for step, nibble in enumerate(nibbles):
        mirrored[step + 1] = (mirrored[step - 1] if step else False) ^ (nibble % 2 == 1)
    return np.where(mirrored[:-1], 255 - LEVELS[nibbles], LEVELS[nibbles])


class Parts(NamedTuple):
    chunks: list  # of [N, padded length] rotated values
    balance: np.ndarray

    @classmethod
    def of(cls, stored):
        raw, is_int4 = stored.tensor.numpy().tobytes(), stored.format == "int4"
        assert raw[:8] == (b"FG04" if is_int4 else b"FG08") + b"\x01\0\0\0"
        assert np.frombuffer(raw, "<i8", 3, 8).tolist() == [stored.n, stored.k, 1]
        n, k, at, chunks = round_up(stored.n, 16), round_up(stored.k, 16), 64, []
        most = round_up(-(-stored.k // -(-stored.k // 2048)), 256)
        for length in (min(most, k - first) for first in range(0, k, most)):
            records = []
            for width in (min(64, n - first) for first in range(0, n, 64)):
                words = np.frombuffer(raw, "u1", length * width >> is_int4, at).reshape(
                    -1, width, 4
                )
                terms = np.frombuffer(raw, "<f4", (1 if is_int4 else 3) * width, at + words.nbytes)
                at += words.nbytes + terms.nbytes
                scale, *rest = terms.astype(float).reshape(-1, width, 1)
                levels = (trellis(words) if is_int4 else words).transpose(1, 0, 2)
                records.append(levels.reshape(width, -1) * scale + (rest or [-127.5 * scale])[0])
            chunks.append(np.concatenate(records)[: stored.n])
        balance = (np.frombuffer(raw, "<u2", offset=at).astype("u4") << 16).view("f4")
        assert len(balance) == k
        return cls(chunks, balance.astype(float))

    def matrix(self, k):
        whole = np.concatenate([rotated(chunk, back=True) for chunk in self.chunks], 1)
        return torch.from_numpy(whole * self.balance)[:, :k]

    def errors(self, x):
        """The most that rounding `x` can move each sum, and the deviation that it is to have."""
        rows = np.pad(x.double().numpy(), ((0, 0), (0, len(self.balance) - x.shape[1])))
        cuts = np.cumsum([chunk.shape[1] for chunk in self.chunks[:-1]], dtype=int)
        most = variance = 0
        for part, chunk in zip(np.split(rows * self.balance, cuts, 1), self.chunks, strict=True):
            step = abs(rotated(part)).max(1, keepdims=True) / 127
            most += step / 2 * abs(chunk).sum(1)
            variance += step**2 / 12 * (chunk**2).sum(1)
        return torch.from_numpy(most), torch.from_numpy(variance**0.5)


def assert_contract(got, x, stored, bias=0, deviations=6):
    parts = Parts.of(stored)
    weight, (most, deviation) = parts.matrix(stored.k), parts.errors(x)
    want = x.double() @ weight.T + bias
    allowed = torch.minimum(most, deviations * deviation)
    allowed += torch.finfo(got.dtype).eps * (want.abs() + allowed) + 1e-2 * deviation
    assert ((got - want).abs() <= allowed).all()
