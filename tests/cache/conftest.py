import subprocess
import sys
import textwrap
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def script():
    """Runs a program in a new process, and returns what it printed."""

    def run(code, *arguments, status=0):
        Path("job.py").write_text(textwrap.dedent(code))
        command = [sys.executable, "-B", "job.py", *map(str, arguments)]
        done = subprocess.run(command, capture_output=True, text=True)
        assert done.returncode == status, done.stderr
        return done.stdout.strip()

    return run


@pytest.fixture
def server():
    """Answers each request with the number of requests so far."""

    class Counting(BaseHTTPRequestHandler):
        def do_GET(self):
            running.count += 1
            self.send_response(200)
            self.end_headers()
            self.wfile.write(str(running.count).encode())

        def log_message(self, *args):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Counting) as running:
        running.count, running.url = 0, f"http://127.0.0.1:{running.server_port}/"
        threading.Thread(target=running.serve_forever, args=(0.01,), daemon=True).start()
        yield running
        running.shutdown()
