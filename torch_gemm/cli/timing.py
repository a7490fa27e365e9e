"""Times rivals in interleaved rounds, so that a drifting machine slows them all alike."""

import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

Call = Callable[[], object]

MIN_ROUNDS = 3
TURN_SECONDS = 0.01


def wait_until_idle() -> None:
    """Lets the threads that the last library left spinning go to sleep."""
    for _ in range(200):
        used = time.process_time()
        time.sleep(0.004)
        if time.process_time() - used < 0.001:
            return


def _seconds_per_call(call: Call, turn: float) -> float:
    """Calls at least once, and then again until `turn` seconds have passed."""
    start, calls, elapsed = time.perf_counter(), 0, 0.0
    while not calls or elapsed < turn:
        call()
        calls += 1
        elapsed = time.perf_counter() - start
    return elapsed / calls


def timed_rounds(
    calls: Mapping[str, Call], *, rounds: int = 7, seconds: float = 10, settle: bool = True
) -> dict[str, list[float]]:
    """Each rival's seconds per call in each round. Past `seconds`, it stops at MIN_ROUNDS rounds.

    `settle` may be off when all rivals share PyTorch's threads.
    """
    for call in calls.values():  # the first call may be mostly set-up
        call()
    times: dict[str, list[float]] = {name: [] for name in calls}
    deadline = time.perf_counter() + seconds
    for done in range(rounds):
        if done >= MIN_ROUNDS and time.perf_counter() > deadline:
            break
        for name, call in calls.items():
            if settle:
                wait_until_idle()
            # A short call is timed with its threads awake and its data back in the cache.
            if not times[name] or times[name][-1] < 3 * TURN_SECONDS:
                _seconds_per_call(call, TURN_SECONDS / 2)
            times[name].append(_seconds_per_call(call, TURN_SECONDS))
    return times


def race(calls: Mapping[str, Call], **options: Any) -> dict[str, float]:
    """The medians of `timed_rounds`."""
    return {name: statistics.median(t) for name, t in timed_rounds(calls, **options).items()}
