import pytest
import torch

from torch_gemm.formats import FORMATS

ops = torch.ops.fastgemm


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def small_layers_take_the_format(request, monkeypatch):
    """In a test that has a `weight_dtype`, even those that are too small to gain from it."""
    case = getattr(request.node, "callspec", None)
    if case and case.params.get("weight_dtype") in (torch.int8, torch.int4):
        for name in ("int8", "int4"):
            monkeypatch.setitem(vars(FORMATS[name]), "most_overhead", torch.inf)


@pytest.fixture(params=ops._supported_isas())
def isa(request):
    """Runs the test on each path that this processor has."""
    before = ops._current_isa()
    ops._select_isa(request.param)
    yield request.param
    ops._select_isa(before)


@pytest.fixture(params=[*ops._supported_isas(), *["cuda"] * torch.cuda.is_available()])
def device(request):
    """Runs the test on each CPU path and, where there is one, on the GPU."""
    if request.param == "cuda":
        yield "cuda"
        return
    before = ops._current_isa()
    ops._select_isa(request.param)
    yield "cpu"
    ops._select_isa(before)
