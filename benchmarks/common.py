"""What every benchmark shares: taking turns with a peer, measuring memory and printing rows."""

import gc
import os
import tracemalloc
from time import perf_counter

# The peers read these when they are imported.
os.environ.update(
    DO_NOT_TRACK="1",
    HAMILTON_TELEMETRY_ENABLED="false",
    PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY="false",
    PREFECT_SERVER_ANALYTICS_ENABLED="false",
)

missed = []


def best_of(*calls, rounds=5):
    """The shortest time of each call, in seconds. They take turns, so noise hits all alike."""
    best = [float("inf")] * len(calls)
    for _ in range(rounds):
        for index, call in enumerate(calls):
            gc.collect()
            start = perf_counter()
            call()
            best[index] = min(best[index], perf_counter() - start)
    return best


def peak_memory(call):
    """The most bytes that Python held at once during the call."""
    gc.collect()
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def duration(seconds):
    unit, size = ("s", 1) if seconds >= 1 else ("ms", 1e-3) if seconds >= 1e-3 else ("µs", 1e-6)
    return f"{seconds / size:.{2 if unit == 's' else 1}f} {unit}"


def megabytes(size):
    return f"{size / 1e6:.1f} MB"


def heading(title):
    print(f"\n{title}\n{'':40}{'flownb':>10}  {'beside':<22}{'':>10}{'ratio':>8}  target")


def row(work, ours, peer, theirs, *, faster=None, within=None, show=duration):
    """Print a result. The target is to be `faster` times better, or `within` so many times."""
    if within is not None:
        ratio, target, met = ours / theirs, f"≤ {within}", ours / theirs <= within
    else:
        ratio, target, met = theirs / ours, f"≥ {faster}", theirs / ours >= (faster or 0)
    if not met:
        missed.append(work)
    verdict = f"{target}{'' if met else '  MISSED'}" if faster or within else ""
    print(
        f"{work:40}{show(ours):>10}  {peer:<22}{show(theirs):>10}{ratio:8.2f}  {verdict}",
        flush=True,
    )
