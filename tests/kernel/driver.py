"""A real kernel, spoken to as JupyterLab does."""

import os
from dataclasses import dataclass, field

from jupyter_client.manager import start_new_kernel


@dataclass
class Reply:
    status: str = ""
    outputs: list = field(default_factory=list)  # (message type, content)

    def text(self, stream="stdout"):
        return "".join(
            c["text"] for kind, c in self.outputs if kind == "stream" and c["name"] == stream
        )

    @property
    def value(self):
        assert self.status == "ok", self.error
        return next(
            (c["data"]["text/plain"] for k, c in self.outputs if k == "execute_result"), None
        )

    @property
    def error(self):
        return "\n".join(line for k, c in self.outputs if k == "error" for line in c["traceback"])


class Kernel:
    def __init__(self, folder, *, plain=False, name="book.ipynb"):
        """`name` is that of its session: "" gives the folder alone, and None no name."""
        env = {**os.environ, "JPY_SESSION_NAME": "" if name is None else str(folder / name)}
        self.manager, self.client = start_new_kernel(cwd=str(folder), env=env)
        self.displays = {}  # the latest content of each display that can be updated
        if not plain:
            self.execute("%load_ext flownb")

    def send(self, code, cell_id=None, deleted=(), metadata=None, *, stop_on_error=False):
        content = {"code": code, "silent": False, "allow_stdin": True}
        content["stop_on_error"] = stop_on_error
        if cell_id:
            metadata = {"cellId": cell_id, "deletedCells": list(deleted)}
        message = self.client.session.msg("execute_request", content, metadata=metadata or {})
        self.client.shell_channel.send(message)
        return message["header"]["msg_id"]

    def collect(self, request):
        reply = Reply()
        while True:
            message = self.client.get_iopub_msg(timeout=120)
            kind, content = message["msg_type"], message["content"]
            if display_id := content.get("transient", {}).get("display_id"):
                self.displays[display_id] = content["data"]
            if message["parent_header"].get("msg_id") == request:
                if kind == "status" and content["execution_state"] == "idle":
                    break
                reply.outputs.append((kind, content))
        while not reply.status:  # a slow start leaves spare replies to kernel_info behind
            message = self.client.get_shell_msg(timeout=60)
            if message["parent_header"].get("msg_id") == request:
                reply.status = message["content"]["status"]
        return reply

    def execute(self, code, cell_id=None, deleted=(), metadata=None):
        return self.collect(self.send(code, cell_id, deleted, metadata))

    def under(self, reply):
        """The HTML that now stands under the cell that gave this reply."""
        ids = [c["transient"]["display_id"] for k, c in reply.outputs if k == "display_data"]
        return "".join(self.displays[one].get("text/html", "") for one in ids)

    def close(self):
        self.client.stop_channels()
        if self.manager.has_kernel:
            self.manager.shutdown_kernel(now=True)
