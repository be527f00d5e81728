"""The experiments' verdicts on generated flows, set against what really happens to them."""

import asyncio
import json
import os
import signal
import subprocess
import sys
import time
from contextlib import nullcontext
from random import Random

import pytest

import flownb
from flownb import Parallel, explore
from flownb.lab.crashes import AFTER, BEFORE

SEEDS = int(os.environ.get("FLOWNB_EXAMPLES", "0:3").split(":")[1])


def generated_task(random, world):
    """A task that reads a variable, pauses in some way, and writes one."""
    source, target, amount = random.choice("xy"), random.choice("xy"), random.randint(1, 2)
    kind = random.choice(["def", "sleep", "sleep", "none", "thread", "time-out", "gather"])
    is_locked = random.random() < 0.4

    def blocking():
        seen = world[source]
        time.sleep(world["jitter"]())
        world[target] = seen + amount

    async def update():
        seen = world[source]
        if kind != "none":
            await asyncio.sleep(world["jitter"]())
        world[target] = seen + amount

    async def coroutine():
        async with flownb.uses("world") if is_locked else nullcontext():
            if kind == "thread":
                await asyncio.to_thread(blocking)
            elif kind == "gather":
                await asyncio.gather(update(), update())
            elif kind == "time-out":
                await asyncio.gather(asyncio.wait_for(update(), 0.002), return_exceptions=True)
            else:
                await update()

    return blocking if kind == "def" else coroutine


@pytest.mark.parametrize("seed", range(10 * SEEDS))
def test_what_real_runs_give_is_among_the_outcomes(seed):
    random, world = Random(seed), {}
    tree = Parallel(generated_task(random, world), generated_task(random, world))

    def reset(jitter=float):
        world.update(x=0, y=0, jitter=jitter)

    found = explore(tree, lambda: (world["x"], world["y"]), reset, most=200)
    real = set()
    for _ in range(8):
        reset(lambda: random.choice([0, 0.001, 0.004]))
        flownb.run(tree)
        real.add((world["x"], world["y"]))
    if found.untested:
        assert not found.safe
    else:
        assert real <= {outcome.value for outcome in found.outcomes}


EFFECTS = [
    "Path(name).write_text('done')",
    "with open(name, 'a') as file: file.write('done')",
    "if not Path(name).exists(): Path(name).write_text('done')",
    "Path(name).write_text(Path(name).read_text() + '!' if Path(name).exists() else 'done')",
    "len(name)",
]
TASK = """
@flow.task({options})
def task{number}({parameter}):
    name = f"{number}{{{parameter} or ''}}.out"
    {effect}
"""
PROGRAM = """
import json, os, signal, sys
from pathlib import Path
import flownb
from flownb.flow.driver import Driver

flow = flownb.Flow("generated")
flow.task(lambda: ["a", "b"], name="letters")
flow.task(lambda: "", name="nothing")
{tasks}
def observe():
    return {{path.name: path.read_text() for path in Path().glob("*.out")}}

def reset():
    for path in Path().glob("*.out"):
        path.unlink()

def kill_at(method, task):
    real = getattr(Driver, method)
    def dying(driver, news):
        if task == (news.node.name if method == "_start" else news.task):
            os.kill(os.getpid(), signal.SIGKILL)
        return real(driver, news)
    setattr(Driver, method, dying)

if sys.argv[1] == "test":
    print(flownb.check_idempotent(flow, observe, reset).table.to_json(orient="records"))
else:
    if sys.argv[1] != "again":
        kill_at(*sys.argv[1:])
    flow.run(workers=1)
    print(json.dumps(observe()))
"""


@pytest.mark.parametrize("seed", range(SEEDS))
def test_the_crash_test_agrees_with_real_kills(seed, tmp_path):
    random, tasks = Random(seed), ""
    for number in range(2):
        each = random.random() < 0.4
        tasks += TASK.format(
            number=number,
            effect=random.choice(EFFECTS),
            options="each='letters'" if each else "",
            parameter="letter" if each else "nothing",
        )

    def call(folder, *arguments):
        folder.mkdir(exist_ok=True)
        (folder / "program.py").write_text(PROGRAM.format(tasks=tasks))
        environment = os.environ | {"FLOWNB_STORE": str(folder / "store")}
        command = [sys.executable, "program.py", *arguments]
        return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)

    trials = json.loads(call(tmp_path / "simulated", "test").stdout)
    trials = [trial for trial in trials if trial["task"].startswith("task")]
    trials = [trial for trial in trials if trial["crash"] in (BEFORE, AFTER)]
    assert len(trials) >= 4
    for number, trial in enumerate(trials):
        folder, method = (
            tmp_path / str(number),
            "_start" if trial["crash"] == BEFORE else "_conclude",
        )
        assert call(folder, method, trial["task"]).returncode == -signal.SIGKILL
        assert json.loads(call(folder, "again").stdout) == trial["saw"], trial
