"""Keys are part of the store's format: when one changes, users pay for that result again.

If this fails, undo the change or migrate the store. Record keys only for a new version of Python,
whose bytecode and syntax trees have digests of their own.
"""

import json
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent
RECORDED = json.loads((HERE / "keys.json").read_text())


def test_every_kind_of_task_has_its_recorded_key(script):
    version = "{}.{}".format(*sys.version_info)
    if version not in RECORDED:
        pytest.skip(f"no keys are recorded for Python {version}")
    printed = script((HERE / "keyed_work.py").read_text())
    assert json.loads(printed.splitlines()[-1]) == RECORDED[version]
