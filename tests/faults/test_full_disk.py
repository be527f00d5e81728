import os
import shutil
import subprocess
import sys

from tests.faults.helpers import ROOT

MOUNT = 'mount -t tmpfs -o size=40m small "$PWD" && cd "$PWD" && exec "$@"'
ON_A_SMALL_DISK = ["unshare", "--map-root-user", "--mount", "sh", "-c", MOUNT, "sh"]


def test_a_full_disk_is_named_and_the_next_run_is_right(tmp_path):
    (disk := tmp_path / "disk").mkdir()
    mounts = shutil.which("unshare") and not subprocess.call([*ON_A_SMALL_DISK, "true"], cwd=disk)
    command = [sys.executable, "-m", "tests.faults.full_disk", tmp_path]
    env = os.environ | {"PYTHONPATH": str(ROOT), "FLOWNB_STORE": ".flownb"}
    done = subprocess.run(
        ON_A_SMALL_DISK + command if mounts else command,
        cwd=disk,
        env=env,
        text=True,
        capture_output=True,  # pipes, since a limit on the size of files would apply to pytest's
    )
    print(done.stdout)
    assert (done.returncode, done.stderr) == (0, ""), done.stderr
