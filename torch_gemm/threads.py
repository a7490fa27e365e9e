"""Work that must leave no trace on the caller's thread."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

Result = TypeVar("Result")


def on_new_thread(work: Callable[[], Result]) -> Result:
    """It starts with none of the caller's modes, and the OpenMP workers that it starts end with it.

    Left alive, those would hang a process that is forked later.
    """
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(work).result()
