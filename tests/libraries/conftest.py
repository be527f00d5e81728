"""Real libraries, with their telemetry off and their servers on loopback."""

import json
import logging
import os
import threading
import time
import zlib
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.interpreter import Interpreter
from tests.kernel.conftest import kernel  # noqa: F401
from tests.ports import free_port
from tests.proof.conftest import new_process, notebook  # noqa: F401

S3_PORT, LLM_PORT = free_port(), free_port()
os.environ |= {
    "AWS_ACCESS_KEY_ID": "testing",
    "AWS_SECRET_ACCESS_KEY": "testing",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_REGION": "us-east-1",
    "AWS_ALLOW_HTTP": "true",
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_ENDPOINT_URL": f"http://127.0.0.1:{S3_PORT}",
    "OPENAI_BASE_URL": f"http://127.0.0.1:{LLM_PORT}/v1",
    "OPENAI_API_KEY": "not-a-real-key",
    "ANTHROPIC_BASE_URL": f"http://127.0.0.1:{LLM_PORT}",
    "ANTHROPIC_API_KEY": "not-a-real-key",
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "PLOOMBER_STATS_ENABLED": "false",
    "PLOOMBER_VERSION_CHECK_DISABLED": "true",
    "OMP_NUM_THREADS": "1",
}


@pytest.fixture(scope="session")
def interpreters():
    slow = ("torch", "torch._dynamo", "sklearn.model_selection", "sklearn.linear_model")
    slow += ("tests.libraries.test_cases",)
    both = [Interpreter(1, slow), Interpreter(2, slow)]
    yield both
    for interpreter in both:
        interpreter.close()


@pytest.fixture(scope="session")
def s3():
    import boto3
    from moto.server import ThreadedMotoServer

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = ThreadedMotoServer("127.0.0.1", S3_PORT, verbose=False)
    server.start()
    client = boto3.client("s3")
    client.create_bucket(Bucket="bucket", ACL="public-read")
    yield client
    server.stop()


class Model(BaseHTTPRequestHandler):
    """Answers as OpenAI and Anthropic do, with a label that follows from the prompt."""

    def do_POST(self):
        asked = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.calls.append(asked)
        time.sleep(0.4)  # what makes it worth keeping
        number = zlib.crc32(json.dumps(asked["messages"]).encode())
        topic = ["billing", "delivery", "quality"][number % 3]
        text = json.dumps({"topic": topic, "urgency": 1 + number % 5})
        message = {"role": "assistant", "content": text}
        reply = {"id": "one", "model": asked["model"], "created": 0, "object": "chat.completion"}
        reply["choices"] = [{"index": 0, "finish_reason": "stop", "message": message}]
        reply["usage"] = {"prompt_tokens": number % 90, "completion_tokens": 9, "total_tokens": 99}
        if self.path.endswith("/messages"):
            reply = {"id": "one", "model": asked["model"], "type": "message", "role": "assistant"}
            reply["content"] = [{"type": "text", "text": text}]
            reply["usage"] = {"input_tokens": 1, "output_tokens": 9}
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())

    def log_message(self, *args):
        pass


@pytest.fixture(scope="session")
def llm():
    with ThreadingHTTPServer(("127.0.0.1", LLM_PORT), Model) as server:
        server.calls = []
        server.socket.listen(128)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()
