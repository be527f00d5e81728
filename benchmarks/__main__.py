"""`python -m benchmarks [NAME…]` runs the named modules of this folder, or all of them."""

import pkgutil
import subprocess
import sys
from pathlib import Path

FOLDER = Path(__file__).parent
# A process for each, because audit hooks and threads left by one would slow the next.
ONE = "from benchmarks import common, {0}; {0}.main(); raise SystemExit(bool(common.missed))"

known = [m.name for m in pkgutil.iter_modules([FOLDER]) if m.name not in ("__main__", "common")]
names = sys.argv[1:] or known
if unknown := set(names) - set(known):
    sys.exit(f"there is no benchmark {', '.join(unknown)}. There are: {', '.join(known)}.")
failed = [
    n for n in names if subprocess.call([sys.executable, "-c", ONE.format(n)], cwd=FOLDER.parent)
]
sys.exit(f"\nfailed or missed a target: {', '.join(failed)}" if failed else 0)
