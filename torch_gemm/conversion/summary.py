"""summary: what `convert` did to a model."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor, nn

from ..formats import ORIGINAL
from ..fusion.program import known
from ..nn.converted import Converted
from ..nn.fused import Fused
from ..nn.kinds import why_not
from ..table import table
from ..torch_private import local_shard
from ..weight.frozen import FrozenWeight
from ..weight.parameter import format_label, format_of
from .slots import Slot, check_model, slots_by_parameter, without_numbers


@dataclass(frozen=True)
class Row:
    """One matrix weight. A tied weight has one row, under the layer that multiplies by it."""

    name: str
    shape: tuple[int, ...]
    served: bool  # whether its products run on our kernels
    format: str  # the dtype that it is stored in
    precision: str | None  # None unless it is served
    bytes_before: int
    bytes_after: int
    reason: str  # why it is not served, or not in the format asked for


@dataclass(frozen=True)
class Summary:
    """Print it for a table. Bytes count every parameter and buffer of the model once."""

    rows: tuple[Row, ...]
    bytes_before: int
    bytes_after: int
    error: float | None = None  # of the output of `calibrate`, where `convert` had a tolerance
    fused: tuple[str, ...] = field(default=(), compare=False)  # modules that have run as one call
    # Those that have run their own code instead, each with the reason.
    unfused: tuple[tuple[str, str], ...] = field(default=(), compare=False)
    may_fuse: bool = False  # which is decided for each module when it is called

    @property
    def served_share(self) -> float:
        """The share of the elements of all matrix weights that is in converted layers."""
        sizes = [(torch.Size(row.shape).numel(), row.served) for row in self.rows]
        return sum(size for size, served in sizes if served) / max(sum(s for s, _ in sizes), 1)

    def __repr__(self) -> str:
        groups = defaultdict(list)  # of rows that differ only in the numbers in their names
        for row in self.rows:
            groups[replace(row, name=without_numbers(row.name))].append(row)
        cells = []
        for row, members in groups.items():
            name = members[0].name if len(members) == 1 else f"{row.name} (x{len(members)})"
            shape, precision = "x".join(map(str, row.shape)), row.precision or "stock"
            sizes = (_size(len(members) * size) for size in (row.bytes_before, row.bytes_after))
            cells.append((name, shape, row.format, precision, *sizes, row.reason))
        header = "weight", "shape", "format", "precision", "before", "after", "note"
        served = sum(row.served for row in self.rows)
        total = (
            f"Serving {served} of {len(self.rows)} matrix weights, {self.served_share:.1%} of "
            f"their elements. Model: {_size(self.bytes_before)} -> {_size(self.bytes_after)}."
        )
        if self.error is not None:
            total += f" Error on the calibration inputs: {self.error:.1e}."
        lines = [table(header, cells), total]
        for name, count in Counter(map(without_numbers, self.fused)).items():
            lines.append(f"Fused: {name} (x{count})")
        unfused = Counter((without_numbers(name), reason) for name, reason in self.unfused)
        for (name, reason), count in unfused.items():
            lines.append(f"Not fused: {name} (x{count}), as {reason}")
        if self.may_fuse and not (self.fused or self.unfused):
            lines.append("Modules are fused when they are first called without gradients.")
        return "\n".join(lines)


def summary(model: nn.Module) -> Summary:
    """The present state of each matrix weight of `model`."""
    check_model("summary", model)
    paths = {module: path for path, module in model.named_modules()}
    rows = []
    for weight, slots in slots_by_parameter(model):
        slots.sort(key=lambda slot: isinstance(slot[0], nn.Embedding))
        module, name = next(filter(_is_served, slots), slots[0])
        is_bias = isinstance(module, Converted) and name.endswith("_bias")
        if not (nn.parameter.is_lazy(weight) or is_bias) and weight.dim() >= 2:
            rows.append(_row(f"{paths[module]}.{name}".lstrip("."), (module, name), weight))
    tensors = [t for t in (*model.parameters(), *model.buffers()) if not nn.parameter.is_lazy(t)]
    requests = (r for m in paths if isinstance(m, Converted) for r in m._fastgemm_requests.values())
    errors = [error for request in requests if (error := request.get("error")) is not None]
    sizes = sum(map(_bytes, tensors)), sum(map(_stored_bytes, tensors))
    programs = {path: known(module) for module, path in paths.items() if isinstance(module, Fused)}
    fused = tuple(path for path, some in programs.items() if any(not p.refusal for p in some))
    unfused = tuple(
        (path, some[-1].refusal) for path, some in programs.items() if some and path not in fused
    )
    return Summary(tuple(rows), *sizes, max(errors, default=None), fused, unfused, bool(programs))


def _is_served(slot: Slot) -> bool:
    module, name = slot
    return isinstance(module, Converted) and name in module._fastgemm_names(module)


def _row(path: str, slot: Slot, weight: Tensor) -> Row:
    module, name = slot
    precision = None
    if isinstance(module, Converted) and _is_served(slot):
        precision = format_of(weight).precision_for(module._fastgemm_precision)
        precision = precision if module._fastgemm_multiplies else "highest"
        reason = _note(module, name, weight)
    else:
        reason = why_not(module) or "not converted"
    return Row(
        name=path,
        shape=tuple(weight.shape),
        served=precision is not None,
        format=format_label(weight),
        precision=precision,
        bytes_before=_bytes(weight),
        bytes_after=_stored_bytes(weight),
        reason=reason,
    )


def _note(module: Converted, name: str, weight: Tensor) -> str:
    request, shard = module._fastgemm_requests.get(name, {}), local_shard(weight)
    if not request.get("compressed") or format_of(weight) is not ORIGINAL:
        return "; ".join(filter(None, (request.get("reason"), request.get("refusals"))))
    if isinstance(shard, FrozenWeight) and shard._fastgemm_store.is_lent:
        return "thawed while an array or another tensor shares its memory"
    return "thawed by a write or a cast"


def _bytes(tensor: Tensor) -> int:
    return local_shard(tensor).numel() * tensor.element_size()


def _stored_bytes(tensor: Tensor) -> int:
    shard = local_shard(tensor)
    compressed = isinstance(shard, FrozenWeight) and format_of(shard) is not ORIGINAL
    return _bytes(shard.stored if compressed else shard)  # type: ignore[attr-defined]


def _size(count: int) -> str:
    for unit, name in ((10**9, "GB"), (10**6, "MB"), (10**3, "kB")):
        if count >= unit:
            return f"{count / unit:.1f} {name}"
    return f"{count} B"
