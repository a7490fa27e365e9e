"""The ops that no graph holds: they make weights, or answer questions about the library."""

from ..native import HAS_CUDA_LIBRARY, ops
from .registry import Op, register

_FORMATS = "_formats _format_units _stored_bytes _encode _rounding_error"
_MACHINE = "_supported_isas _current_isa _select_isa _amx_status"
_PLANNER = "_routes _force_route _plan _last_plan _take_guard_counts"
_CUDA = "_select_cuda _cuda_plan" if HAS_CUDA_LIBRARY else ""

for _name in f"{_FORMATS} {_MACHINE} {_PLANNER} {_CUDA}".split():
    register(Op(getattr(ops, _name).default))
