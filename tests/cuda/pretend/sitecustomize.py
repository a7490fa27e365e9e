"""Makes each Python process of rehearse.py look like one on a GPU machine that has only torch."""

import sys
from types import SimpleNamespace

sys.modules["expecttest"] = None

import gpu_only_ops  # noqa: E402, F401
import torch  # noqa: E402
from torch.overrides import TorchFunctionMode  # noqa: E402


class OnTheCpu(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        def moved(value):
            return "cpu" if isinstance(value, str) and value == "cuda" else value

        return func(*map(moved, args), **{k: moved(v) for k, v in (kwargs or {}).items()})


class Graph:
    """What is captured has run, so there is nothing to replay."""

    def replay(self):
        pass


torch.version.cuda = "13.0"
torch.cuda.get_device_capability = lambda *_: (9, 0)
if "-m" in sys.orig_argv and "pytest" not in sys.orig_argv:  # the tests know of the emulator
    vars(torch.cuda).update(
        is_available=lambda: True,
        synchronize=lambda *_: None,
        get_device_name=lambda *_: "the emulator",
        get_device_properties=lambda _: SimpleNamespace(L2_cache_size=1),
        CUDAGraph=Graph,
        graph=lambda _: torch.no_grad(),
    )
    encoder = torch.nn.TransformerEncoder
    torch.nn.TransformerEncoder = lambda layer, _: encoder(layer, 1)
    OnTheCpu().__enter__()
    from torch_gemm.formats.panels import PANELS

    vars(PANELS)["devices"] = ()  # as a GPU's tensors would find it
