"""From what was traced to the steps that the kernels have, with as few passes as they allow."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ..ops.activations import identify, probes
from .trace import Node, refuse


@dataclass(eq=False)
class Step:
    """csrc/cpu/program says what each kind does. "input", "columns" and "held" only name memory."""

    kind: str
    width: int
    dtype: torch.dtype
    a: "Step | None" = None
    b: "Step | None" = None  # added after the activation, or multiplied
    c: "Step | None" = None
    activation: str | None = None
    multiplies: bool = False
    scalar: float = 1.0
    group: int = 1
    details: dict[str, Any] = field(default_factory=dict)

    @property
    def sources(self) -> list["Step"]:
        return [step for step in (self.a, self.b, self.c) if step]


def lower(result: Node, appends: list[Node]) -> list[list[Step]]:
    """Runs of steps, in order. The very last step gives the result."""
    reader = _Reader()
    effects, last = [reader.step(node) for node in appends], reader.step(result)
    if last.kind in ("input", "columns", "held") or any(last in _reached([e]) for e in effects):
        last = Step("combine", last.width, result.dtype, last)
    last.dtype = result.dtype
    steps = _reached([*effects, last])
    uses = Counter(source for step in steps for source in step.sources)
    for step in steps:
        _fold(step, uses)
    return _schedule(_reached([*effects, last]))


def _uncast(node: Any) -> Any:
    while isinstance(node, Node) and node.op == "cast":
        node = node.args[0]
    return node


def _match(node: Any, op: Any) -> Any:
    """Its arguments, if it is that op or that elementwise function."""
    node = _uncast(node)
    if isinstance(node, Node) and node.op == "elementwise" and node.args[1] is op:
        return _uncast(node.args[0]), *node.args[2]
    return tuple(map(_uncast, node.args)) if isinstance(node, Node) and node.op == op else None


class _Reader:
    def __init__(self) -> None:
        self._steps: dict[Node, Step] = {}

    def step(self, given: Node) -> Step:
        node = _uncast(given)
        if node not in self._steps:
            self._steps[node] = self._read(node)
        return self._steps[node]

    def _read(self, node: Node) -> Step:
        def new(kind: str, *sources: Node, **fields: Any) -> Step:
            fields.update(zip("abc", map(self.step, sources), strict=False))
            return Step(kind, node.width, node.dtype, **fields)

        first, *rest = node.args
        if node.op in ("input", "held"):
            return new(node.op, details={"index": first})
        if node.op == "columns":
            return new("columns", first, details={"start": rest[0]})
        if node.op == "product":
            names = "weight", "bias", "precision", "transposed"
            return new("product", first, details=dict(zip(names, rest, strict=True)))
        if node.op == "append":
            return new("append", first, group=rest[0], details={"index": rest[1]})
        if node.op == "attend":
            key, value, mask, causal, scale, group = rest
            details = {"mask": mask, "causal": causal}
            return new("attend", first, key, value, scalar=scale, group=group, details=details)
        if norm := _as_norm(node):
            x, group, eps, centers, weight, bias = norm
            details = {"centers": centers, "weight": weight, "bias": bias}
            return new("norm", x, scalar=eps, group=group, details=details)
        if rotary := _as_rotary(node):
            return new("rotary", rotary[0], group=rotary[1], details={"angles": rotary[2:]})
        if node.op in ("add", "mul", "elementwise"):
            source, values = _curve(node)
            if source is not node and (activation := identify(probes(), values)):
                return new("combine", source, activation=activation)
        if node.op == "mul" and not isinstance(rest[0], Node):
            return new("combine", first, scalar=rest[0])
        if node.op in ("add", "mul") and isinstance(rest[0], Node):
            return new("combine", first, rest[0], multiplies=node.op == "mul")
        refuse("it has arithmetic that the kernels lack")


def _as_norm(node: Any) -> Any:
    """x, the group, epsilon, whether it centers, the weight and the bias."""
    if node.op == "norm":
        return node.args
    x, factor = _match(node, "mul") or (None, None)
    if isinstance(factor, Node) and factor.op == "vector":
        inner = _as_norm(x)
        return (*inner[:4], factor, None) if inner and inner[4:] == (None, None) else None
    (total,) = _match(factor, torch.rsqrt) or (None,)
    mean, eps = _match(total, "add") or (None, None)
    squares, group = _match(mean, "mean") or (None, None)
    if _match(squares, torch.pow) == (x, 2) and not isinstance(eps, Node):
        return x, group, eps, False, None, None
    return None


def _as_rotary(node: Node) -> Any:
    """x * cos + cat(-x[half:], x[:half]) * sin, as x, the group, and the inputs cos and sin."""
    terms: Any = [
        _match(term, "mul") or (None, None) for term in _match(node, "add") or (None, None)
    ]
    (x, cos), (turned, sin) = terms
    negated, first = _match(turned, "cat") or (None, None)
    (second,) = _match(negated, torch.neg) or (None,)
    source, start, half = _match(first, "part") or (None, None, 0)
    halves = source is x and start == 0 and _match(second, "part") == (x, half, 2 * half)
    if halves and _match(cos, "angles") and _match(sin, "angles") and turned.width == x.width:
        return x, 2 * half, cos.args[0], sin.args[0]
    return None


def _curve(node: Node) -> tuple[Node, Tensor]:
    """The one node of which this is an elementwise function, and that function's values.

    Like the compile backend, it knows an activation by those, however it is spelled.
    """
    node = _uncast(node)
    if node.op == "elementwise":
        operand, function, args, options = node.args
        source, values = _curve(operand)
        return source, function(values, *args, **options)
    if node.op in ("add", "mul"):
        (source, values), other = _curve(node.args[0]), node.args[1]
        other_source, other = _curve(other) if isinstance(other, Node) else (source, other)
        if other_source is source:
            return source, values + other if node.op == "add" else values * other
    return node, probes()


def _reached(last: list[Step]) -> list[Step]:
    """Each after its sources."""
    found: dict[Step, None] = {}

    def visit(step: Step) -> None:
        if step not in found:
            for source in step.sources:
                visit(source)
            found[step] = None

    for step in last:
        visit(step)
    return list(found)


def _fold(step: Step, uses: Counter[Step]) -> None:
    """Has the step take over a source that nothing else uses, where one pass can do both."""

    def is_open(source: Step | None, *kinds: str) -> bool:
        return source is not None and source.kind in kinds and uses[source] == 1 and not source.b

    def take_over(source: Any, **changes: Any) -> None:
        vars(step).update(vars(source) | {"dtype": step.dtype} | changes)

    query: Any = step.a
    if step.kind == "attend" and is_open(query, "combine") and not query.activation:
        step.a, step.scalar = query.a, step.scalar * query.scalar
    elif step.kind == "combine" and step.activation and is_open(query, "product"):
        if not query.activation:
            take_over(query, activation=step.activation)
    elif step.kind == "combine" and step.b:
        kinds = ("product", "combine") if step.multiplies else ("product", "combine", "norm")
        for source, other in ((step.b, step.a), (step.a, step.b)):
            if is_open(source, *kinds):
                return take_over(source, b=other, multiplies=step.multiplies)


def _schedule(steps: list[Step]) -> list[list[Step]]:
    """Products of one input go together, and so do steps that keep to their own rows."""

    def in_order() -> Iterator[Step]:
        done: set[Step] = set()
        for first in steps:
            siblings = (s for s in steps if s.kind == first.kind == "product" and s.a is first.a)
            for step in (first, *siblings):
                if step not in done and done.issuperset(step.sources):
                    done.add(step)
                    yield step

    runs: list[list[Step]] = []
    last_purpose = None
    for step in in_order():
        if step.kind in ("input", "columns", "held"):
            continue
        purpose = {"product": step.a, "attend": step}.get(step.kind, "rows")
        runs += [] if purpose is last_purpose else [[]]
        runs[-1].append(step)
        last_purpose = purpose
    return runs
