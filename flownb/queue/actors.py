"""Who changes a queue, for its history; and whether a holder on this machine is still alive."""

import getpass
import os
import socket
from contextlib import suppress
from functools import cache
from pathlib import Path

import psutil

COLUMNS = "worker, host, account, pid, machine, crew, deadline"


def describe(name: str, pool_id: str, deadline: float | None) -> list[object]:
    account = ""
    with suppress(OSError, KeyError):  # a container's user may have no name
        account = getpass.getuser()
    pid = os.getpid()
    worker = f"{name} in process {pid}" if name else f"process {pid}"
    return [worker, socket.gethostname(), account, pid, machine(), pool_id, deadline]


@cache
def machine() -> str:
    """Equal only where a process id means the same: not after a boot, nor in another container."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot} {os.stat('/proc/self/ns/pid').st_ino}"
    except OSError:
        return f"{socket.gethostname()} {psutil.boot_time():.0f}"


def is_dead(pid: int) -> bool:
    """In doubt it is alive, and its lease decides."""
    if not psutil.pid_exists(pid):
        return True
    with suppress(psutil.Error):
        return bool(psutil.Process(pid).status() == psutil.STATUS_ZOMBIE)
    return False
