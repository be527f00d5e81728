"""What the tasks that are running in this process leave for another."""

import os
import sys
import time
from typing import NamedTuple

IDLE_CORES = 0.2
PROBES, PROBE_SECONDS = 4, 0.002


class Load(NamedTuple):
    cores: float  # that the process keeps busy
    holds_gil: bool


def cpus() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def measure() -> Load:
    """A thread that wakes while another holds the GIL has to wait for the switch interval."""
    began, used = time.perf_counter(), time.process_time()
    for _ in range(PROBES):
        time.sleep(PROBE_SECONDS)
    elapsed = time.perf_counter() - began
    cores = (time.process_time() - used) / elapsed
    late = elapsed / PROBES - PROBE_SECONDS
    return Load(cores, late > sys.getswitchinterval() / 2 and cores > IDLE_CORES)
