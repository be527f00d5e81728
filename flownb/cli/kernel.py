"""A kernel for one notebook, with flownb loaded in it and a connection of our own to it."""

import asyncio
import logging
import os
import sys
import tempfile
import threading
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from multiprocessing.connection import Listener
from queue import SimpleQueue
from typing import Any

from jupyter_client.kernelspec import KernelSpec, KernelSpecManager, NoSuchKernel
from nbclient import NotebookClient
from nbformat import from_dict

from flownb import __version__
from flownb.cli.notebook_file import NotebookFile
from flownb.cli.request import UsageError
from flownb.engine.errors import FlowError

_SESSION = "__import__('flownb.ipython.extension', fromlist='_').current_session()"
_CONNECT = """\
if __import__('flownb').__version__ != {version!r}:
    raise ImportError('its flownb is version ' + __import__('flownb').__version__)
__import__({module!r}, fromlist='_').{kind}.connect({address!r}, {key!r})
"""


class StreamingClient(NotebookClient):
    """Tells of what a cell prints as it comes."""

    tell: Callable[..., None]

    def process_message(self, msg: dict[str, Any], cell: Any, cell_index: int) -> Any:
        if msg["msg_type"] == "stream":
            self.tell("printed", msg["content"]["text"])
        return super().process_message(msg, cell, cell_index)


class Kernel:
    def __init__(self, notebook: NotebookFile, name: str | None) -> None:
        self._notebook = notebook
        self._name = name or (notebook.node.metadata.get("kernelspec") or {}).get("name", "python3")
        specs, self.note = KernelSpecManager(), ""
        try:
            self._spec = specs.get_kernel_spec(self._name)
        except NoSuchKernel:
            if name:
                raise UsageError(
                    f'the kernel "{name}" is not installed. Install it, or choose one of these '
                    f"with --kernel: {', '.join(sorted(specs.find_kernel_specs()))}."
                ) from None
            from ipykernel.kernelspec import get_kernel_dict

            self._spec = KernelSpec(**get_kernel_dict())
            self.note = (
                f'The kernel "{self._name}" is not installed here, so {sys.executable} is used.'
            )
        if (language := self._spec.language).lower() != "python":
            raise UsageError(f'the kernel "{self._name}" is for {language}, not for Python.')
        self._client = StreamingClient(
            notebook.node,
            kernel_name=self._name,
            allow_errors=True,
            record_timing=False,
            log=logging.Logger("nbclient", logging.CRITICAL),
        )
        self._replies: SimpleQueue[Any] = SimpleQueue()
        # What to call with each kind of news. Also "printed", "events", "warning" and "worked".
        self.listeners: dict[str, Callable[..., None]] = {"reply": self._replies.put}
        self._client.tell = self._tell
        self._pipes: list[Any] = []
        self._cell_id: str | None = None
        self._reply: dict[str, Any] = {}
        self._client.on_cell_executed = lambda execute_reply, **_: self._reply.update(execute_reply)

    @asynccontextmanager
    async def running(self, module: str, kind: str) -> AsyncIterator[None]:
        """Start the kernel. `kind` is the class, in `module`, of the session that answers in it."""
        client, notebook = self._client, self._notebook
        manager = client.km = client.create_kernel_manager()
        manager._kernel_spec = self._spec
        names = {"JPY_SESSION_NAME": str(notebook.path), "FLOWNB_STORE": str(notebook.store)}
        # ipykernel repeats on its own streams what a subprocess prints.
        with tempfile.TemporaryFile() as noise, tempfile.TemporaryDirectory() as private:
            if os.name == "posix":
                # Another program can take a TCP port before the kernel does, or read from it.
                manager.transport, manager.ip = "ipc", os.path.join(private, "kernel")
            try:
                try:
                    await client.async_start_new_kernel(
                        cwd=notebook.path.parent, env=os.environ | names, stdout=noise, stderr=noise
                    )
                    channels: Any = await client.async_start_new_kernel_client()
                except (OSError, RuntimeError) as error:
                    noise.seek(0)
                    said = noise.read().decode(errors="replace").strip().rpartition("\n")[2]
                    raise UsageError(
                        f'the kernel "{self._name}" did not start: {said or error}'
                    ) from None
                channels.execute = self._send_request
                await self._connect(module, kind)
                yield
                client.set_widgets_metadata()
            finally:
                if manager.has_kernel:
                    await manager.shutdown_kernel(now=not await manager.is_alive())  # type: ignore[misc]
                if client.kc:
                    client.kc.stop_channels()

    def _send_request(self, code: str, **_: Any) -> str:
        """Send a request with the cell's id, as JupyterLab does and nbclient does not."""
        channels: Any = self._client.kc
        ours = self._cell_id is None
        content = {"code": code, "silent": ours, "store_history": not ours, "allow_stdin": False}
        request = channels.session.msg(
            "execute_request",
            content | {"user_expressions": {}, "stop_on_error": False},
            metadata={} if ours else {"cellId": self._cell_id},
        )
        channels.shell_channel.send(request)
        return str(request["header"]["msg_id"])

    async def _connect(self, module: str, kind: str) -> None:
        key = os.urandom(32)
        listener = Listener(authkey=key)
        threading.Thread(target=self._listen, args=[listener], daemon=True).start()
        code = _CONNECT.format(
            version=__version__, module=module, kind=kind, address=listener.address, key=key
        )
        if error := await self._execute_ours(code):
            raise UsageError(
                f'the kernel "{self._name}" cannot load flownb {__version__}: {error["evalue"]}. '
                "Install it there, or choose another with --kernel."
            )

    def _listen(self, listener: Listener) -> None:
        with listener:
            # The second carries nothing. The kernel is killed when it breaks.
            self._pipes += [listener.accept(), listener.accept()]
        try:
            with suppress(EOFError, OSError):
                while True:
                    self._tell(*self._pipes[0].recv())
        finally:  # neither side may be left waiting for the other
            self._pipes[0].close()
            self._replies.put(FlowError("the connection to the kernel was lost."))

    def _tell(self, kind: str, *news: object) -> None:
        if kind in self.listeners:
            self.listeners[kind](*news)

    async def execute(self, index: int, cell_id: str | None, number: int | None) -> dict[str, Any]:
        """Execute one of the notebook's cells. Returns its error, if any."""
        self._cell_id = cell_id
        await self._client.async_execute_cell(self._client.nb.cells[index], index, number)
        content: dict[str, Any] = self._reply.pop("content")
        return content if content["status"] == "error" else {}

    async def _execute_ours(self, code: str) -> dict[str, Any]:
        cells = self._client.nb.cells
        cells.append(from_dict({"cell_type": "code", "source": code, "metadata": {}}))  # type: ignore[no-untyped-call]
        try:
            return await self.execute(len(cells) - 1, None, None)
        finally:
            cells.pop()

    async def ask(self, request: str, *arguments: Any) -> Any:
        """Call a method of the session in the kernel."""
        if error := await self._execute_ours(f"{_SESSION}.answer(*{(request, *arguments)!r})"):
            if error["ename"] == "KeyboardInterrupt":
                raise InterruptedError
            raise FlowError(f"an error in the kernel's flownb: {error['ename']}: {error['evalue']}")
        reply = await asyncio.to_thread(self._replies.get)
        if isinstance(reply, FlowError):
            raise reply
        return reply

    def stop(self, *, now: bool) -> None:
        with suppress(OSError):
            self._pipes[0].send(now)

    async def interrupt(self, timeout: float) -> None:
        """End whatever it is executing, by force if an interrupt does not."""
        manager: Any = self._client.km
        with suppress(RuntimeError):  # it has gone already
            await manager.interrupt_kernel()
            await asyncio.sleep(timeout)
            await manager.provisioner.kill()
