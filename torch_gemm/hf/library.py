"""What fusion has to know of transformers."""

from collections.abc import Iterator
from typing import Any

import transformers
from torch import nn
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.utils import output_capturing

from ..fusion.symbols import Symbol
from ..fusion.trace import Opaque, Trace, refuse
from ..torch_private import global_hooks, hooks_of
from . import attention, cache, cache_layers

# Once hidden states or attentions have been asked for, hooks stay that look here for what to keep.
_collector: Any = output_capturing._active_collector


class Transformers:
    def __init__(self) -> None:
        self.packages = {"transformers", "kernels"}  # the second wraps functions of the first
        attention.install()
        cache_layers.check_layers()

    def settings(self, module: nn.Module) -> Iterator[dict]:
        yield from (ALL_ATTENTION_FUNCTIONS._local_mapping, ALL_ATTENTION_FUNCTIONS._global_mapping)
        for each in module.modules():
            for config in vars(each).values():
                if isinstance(config, transformers.PreTrainedConfig):
                    yield vars(config)
                    yield from (v for v in vars(config).values() if type(v) in (dict, list))

    def context(self) -> Any:
        return tuple(_collector.get() or ())

    def prepare(self, module: nn.Module) -> None:
        hooks = [hook for table in global_hooks() for hook in table.values()]
        hooks += [
            hook for each in module.modules() if each is not module for hook in hooks_of(each)
        ]
        if any(getattr(hook, "__module__", "") != output_capturing.__name__ for hook in hooks):
            refuse("one of its parts has a hook")
        if _collector.compiling:
            refuse("a compiled model is collecting outputs")
        _collector.set({name: Opaque() for name in self.context()})

    def describe(self, argument: Any) -> Any:
        return cache.describe(argument) if isinstance(argument, cache.Cache) else None

    def stand_in(self, trace: Trace, main: Symbol, index: int) -> Any:
        return cache.stand_in(trace, main, lambda call: call.objects[index])
