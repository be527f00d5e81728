import shutil
import subprocess

import pytest

from tests.faults.helpers import ROUNDS, run_module

MOUNT = 'mount -t tmpfs -o size=40m small "$PWD" && cd "$PWD" && exec "$@"'
ON_A_SMALL_DISK = ["unshare", "--map-root-user", "--mount", "sh", "-c", MOUNT, "sh"]


@pytest.mark.parametrize("mount", [True, False] if ROUNDS > 1 else [True])
def test_a_full_disk_is_named_and_the_next_run_is_right(mount, tmp_path):
    """Where mounting is not allowed, a limit on the size of files stands in."""
    (disk := tmp_path / "disk").mkdir()
    through = ON_A_SMALL_DISK
    if not (mount and shutil.which("unshare")) or subprocess.call([*through, "true"], cwd=disk):
        through = []
    run_module("full_disk", disk, tmp_path, through=through)
