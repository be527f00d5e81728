import json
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
    """Answers each request with the number of requests so far.

    `on_request` is given that number, and may return another status, with headers.
    `answer` is given the path, and may return another status, with a body.
    """
    counting = threading.Lock()

    class Counting(BaseHTTPRequestHandler):
        def do_GET(self):
            with counting:
                running.count = count = running.count + 1
            status, headers = running.on_request(count) or (200, {})
            status, body = running.answer(self.path) or (status, count)
            self.send_response(status)
            for header in headers.items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

        do_POST = do_GET

        def log_message(self, *args):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Counting) as running:
        running.count, running.url = 0, f"http://127.0.0.1:{running.server_port}/"
        running.on_request = running.answer = running.handle_error = lambda *given: None
        running.socket.listen(128)
        threading.Thread(target=running.serve_forever, args=(0.01,), daemon=True).start()
        yield running
        running.shutdown()
