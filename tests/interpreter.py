"""Calls a function in a new process with a given hash seed, as a new kernel would.

Each call is forked from a server that has the slow imports behind it.
"""

import gc
import os
import pickle
import subprocess
import sys
import traceback
from importlib import import_module
from pathlib import Path

ROOT = Path(__file__).parents[1]
PRELOADED = ["pandas", "psutil", "tests.proof.test_cases", "tests.proof.test_every_cell"]
PRELOADED += [f"IPython.core.{name}" for name in ("application", "completerlib", "oinspect")]
PRELOADED += [f"flownb.{name}" for name in ("cells.flow", "cells.plain", "flow.stop_file")]
PRELOADED += [f"flownb.ipython.{name}" for name in ("extension", "request_runner", "status_lines")]
PRELOADED += [f"flownb.views.{name}" for name in ("dashboard", "display", "status")]


class Interpreter:
    def __init__(self, hash_seed, preloaded=()):
        environment = os.environ | {"PYTHONHASHSEED": str(hash_seed), "PYTHONPATH": str(ROOT)}
        self._server = subprocess.Popen(
            [sys.executable, "-B", "-P", "-m", __name__, *preloaded],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=environment,
        )

    def call(self, function, *args):
        """It runs in this process's folder and with its store."""
        request = pickle.dumps((function, args))
        pickle.dump((os.getcwd(), os.environ["FLOWNB_STORE"], request), self._server.stdin)
        self._server.stdin.flush()
        error, value = pickle.load(self._server.stdout)
        assert not error, error
        return value

    def close(self):
        self._server.communicate()


def answer(folder, store, request):
    os.chdir(folder)
    os.environ["FLOWNB_STORE"] = store
    try:
        function, args = pickle.loads(request)
        return "", function(*args)
    except BaseException:
        return traceback.format_exc(), None


def serve():
    for name in (*PRELOADED, *sys.argv[1:]):
        import_module(name)
    gc.freeze()  # or each child's collector would copy all of this memory
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb", buffering=0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    while requests.peek(1):
        request = pickle.load(requests)
        if not os.fork():
            replies.write(pickle.dumps(answer(*request)))
            os._exit(0)
        if status := os.wait()[1]:
            replies.write(pickle.dumps((f"the process died with status {status}", None)))


if __name__ == "__main__":
    serve()
