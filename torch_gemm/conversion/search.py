"""Finds the fastest mix of formats that keeps a model's output within a tolerance.

First the narrowest format that is good enough for all weights together. Then as many weights as
possible take the next narrower one, starting with those that save most for the error they add.
"""

import math
import sys
from collections import defaultdict
from collections.abc import Callable, Collection

import torch
from torch import Tensor, nn

from ..formats import WEIGHT_DTYPES, dtype_name, ladder
from ..weight.parameter import compressed_copy
from .choices import Choice
from .slots import without_numbers

MOST_GROUPS = 8  # of each of the two kinds, which leaves 8 runs for the bisection


class Trials:
    """Runs the model with stand-ins for its weights, which themselves stay as they are."""

    def __init__(self, run: Callable[[], list[Tensor]], reference: list[Tensor]) -> None:
        self._run, self._reference, self._runs = run, [t.clone() for t in reference], 1
        self._stand_ins: dict[tuple[Choice, torch.dtype | None], nn.Parameter] = {}

    def error(self, mix: dict[Choice, torch.dtype | None], title: str) -> float:
        try:
            for choice, weight_dtype in mix.items():
                _put(choice, self._stand_in(choice, weight_dtype))
            error = _distance(self._run(), self._reference)
        finally:
            for choice in mix:
                _put(choice, choice.weight)
        self._runs += 1
        print(f"torch_gemm: run {self._runs}, {title}: error {error:.1e}", file=sys.stderr)
        return error

    def _stand_in(self, choice: Choice, weight_dtype: torch.dtype | None) -> nn.Parameter:
        choice.ask_for(weight_dtype)
        key = choice, choice.weight_dtype
        if key not in self._stand_ins:
            self._make_room(*key)
            weight, _ = compressed_copy(choice.weight, key[1], choice.transposed, choice.hints)
            self._stand_ins[key] = weight
        return self._stand_ins[key]

    def _make_room(self, choice: Choice, weight_dtype: torch.dtype | None) -> None:
        """Keeps only the widest other stand-in, and that if the two are smaller than the weight."""
        bits, size = WEIGHT_DTYPES[weight_dtype].bits, 8 * choice.weight.element_size()
        others = [dtype for dtype in WEIGHT_DTYPES if dtype and (choice, dtype) in self._stand_ins]
        others.sort(key=lambda dtype: WEIGHT_DTYPES[dtype].bits)
        if others and (not weight_dtype or WEIGHT_DTYPES[others[-1]].bits + bits < size):
            others.pop()
        for other in others:
            del self._stand_ins[choice, other]


def _put(choice: Choice, weight: nn.Parameter) -> None:
    for module, name in choice.slots:
        module._parameters[name] = weight


def _distance(outputs: list[Tensor], reference: list[Tensor]) -> float:
    """In norm. What is not finite in the reference, such as a masked logit, must stay as it is."""
    if [t.shape for t in outputs] != [t.shape for t in reference]:
        return math.inf
    moved = size = 0.0
    for got, want in zip(outputs, reference, strict=True):
        for new, old in zip(
            got.flatten().split(1 << 20), want.flatten().split(1 << 20), strict=True
        ):
            same = (new == old) | (new.isnan() & old.isnan())
            moved += float((new.double() - old).masked_fill_(same, 0).square().sum())
            size += float(old.double().nan_to_num_(0, 0, 0).square().sum())
    error = math.sqrt(moved / size) if size else math.inf if moved else 0
    return math.inf if math.isnan(error) else error


def search(
    trials: Trials, work: dict[Choice, int], narrowest: torch.dtype | None, tolerance: float
) -> float:
    """Has each choice ask for its format, and returns the error. `work` is that of its products."""
    choices = list(work)
    rungs = ladder(narrowest, max(choice.weight.element_size() for choice in choices))
    for wide in rungs:
        error = trials.error(dict.fromkeys(choices, wide), f"all in {_name(wide)}")
        if error <= tolerance:
            break
    rung = rungs.index(wide)
    narrow, narrowed = rungs[max(rung - 1, 0)], set[Choice]()

    def error_with(some: Collection[Choice], title: str) -> float:
        mix = {choice: narrow if choice in some else wide for choice in choices}
        return trials.error(mix, f"{title} in {_name(narrow)}")

    if rung > 0 and error <= tolerance:
        free = [choice for choice in choices if not choice.must_stay]
        harm = _harm(free, lambda *group: error_with(*group) ** 2 - error**2)
        order = sorted(free, key=lambda choice: harm[choice] / max(work[choice], 1))
        passes, fails = 0, len(order)
        while fails - passes > max(1, len(order) // 256):
            count = (passes + fails) // 2
            if (found := error_with(set(order[:count]), f"{count} of {len(order)}")) <= tolerance:
                passes, error = count, found
            else:
                fails = count
        narrowed = set(order[:passes])
    for choice in choices:
        weight_dtype = narrow if choice in narrowed else wide
        choice.ask_for(weight_dtype, "widened for the tolerance" * (weight_dtype != narrowest))
    return error


def _harm(choices: list[Choice], measure: Callable[..., float]) -> dict[Choice, float]:
    """The squared error that each adds.

    Many are measured in groups, by role and by depth. Each is then taken to add the product of a
    factor for its role and one for its depth.
    """
    if len(choices) <= 2 * MOST_GROUPS:
        return {choice: measure({choice}, choice.name) for choice in choices}
    roles, depths = defaultdict(set), defaultdict(set)
    for index, choice in enumerate(choices):
        roles[without_numbers(choice.name)].add(choice)
        depths[f"part {index * MOST_GROUPS // len(choices) + 1} of the depth"].add(choice)
    by_size = sorted(roles, key=lambda role: -sum(c.weight.numel() for c in roles[role]))
    for role in by_size[MOST_GROUPS - 1 :] if len(roles) > MOST_GROUPS else ():
        roles["the smaller roles"] |= roles.pop(role)
    groups = [(some, measure(some, title)) for title, some in (*depths.items(), *roles.items())]
    finite = [total for _, total in groups if math.isfinite(total)]
    floor, ceiling = 1e-4 * max([*finite, 1e-30]), 1e4 * max([*finite, 1e-30])
    harm = dict.fromkeys(choices, 1.0)
    for some, total in groups * 10:  # iterative proportional fitting
        factor = min(max(total, floor), ceiling) / sum(harm[choice] for choice in some)
        harm.update({choice: harm[choice] * factor for choice in some})
    return harm


def _name(weight_dtype: torch.dtype | None) -> str:
    return dtype_name(weight_dtype) if weight_dtype else "their own type"
