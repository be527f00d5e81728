"""Notebook files: reading one, finding its store, and giving it the outputs of its tasks."""

import json
import os
import re
import warnings
from itertools import groupby
from pathlib import Path
from typing import Any

from flownb.cli import percent_format
from flownb.cli.common import write_private
from flownb.cli.request import UsageError
from flownb.db.folder import flow_name, store_folder
from flownb.engine import events as ev
from flownb.flow.progress import Row
from flownb.tracing import patches


class NotebookFile:
    def __init__(self, path: Path) -> None:
        self.path = locate(path)
        self.store = store_beside(self.path)
        self.node = _read(path)
        self.flow = flow_name(self.path, self.store)

    def flows(self) -> list[str]:
        """Return its own flow, and those that its `%flow use` lines name."""
        text = "\n".join(cell.source for cell in self.node.cells if cell.cell_type == "code")
        used = re.findall(r"""(?m)^%flow +use +(?:"(.+?)"|'(.+?)'|(\S+))""", text)
        return list(dict.fromkeys([self.flow, *map("".join, used)]))

    def write(self, path: Path) -> None:
        import nbformat

        with warnings.catch_warnings(action="ignore"):
            text = nbformat.writes(self.node, capture_validation_error={})  # type: ignore[no-untyped-call]
        write_private(path, text + "\n", self.store)


def locate(path: Path) -> Path:
    """Return a path as a kernel in its folder would see it."""
    return path.parent.resolve() / path.name


def store_beside(notebook: Path) -> Path:
    return store_folder(os.environ.get("FLOWNB_STORE") or locate(notebook).parent / ".flownb")


def _read(path: Path) -> Any:
    patches.skip_iri_checker()
    import nbformat

    try:
        if path.suffix.lower() == ".py":
            data = percent_format.read(percent_format.text_of(path))
        else:
            data = json.loads(path.read_bytes())
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}.") from None
    except SyntaxError as error:
        raise UsageError(
            f"{path} has a `# %%` line whose options are broken: {error.text}"
        ) from None
    except ValueError as error:
        raise UsageError(f"{path} is not a notebook, as its JSON is broken: {error}.") from None
    try:
        with warnings.catch_warnings(action="ignore"):  # of missing ids, which we do not need
            node = nbformat.reads(json.dumps(data), 4, capture_validation_error={})  # type: ignore[no-untyped-call]
        spec, info = (node.metadata.get(part) or {} for part in ("kernelspec", "language_info"))
        language = spec.get("language") or info.get("name") or "python"
        for cell in node.cells:
            cell.setdefault("metadata", {})
            if cell.cell_type not in ("code", "markdown", "raw"):  # or it would be passed over
                raise ValueError(f"a cell has the unknown type {cell.cell_type!r}")
            if cell.cell_type == "code":
                cell.source = cell.source.replace("\r\n", "\n")
                cell.outputs, cell.execution_count = [], None
    except Exception as error:  # nbformat fails in many ways on what is not its format
        cause = str(error).partition("\n")[0][:200] or "nbformat cannot read it"
        raise UsageError(f"{path} is JSON, but not a notebook: {cause}.") from None
    if not language.lower().startswith(("python", "ipython")):
        raise UsageError(f"{path} is a notebook in {language}, and flownb runs only Python.")
    node.metadata.pop("widgets", None)
    return node


def outputs_of(row: Row, number: int) -> list[Any]:
    """Return what the cell would show had the kernel executed it."""
    from nbformat import from_dict

    outputs: list[dict[str, Any]] = []
    last_attempt = row.spans[-1].start if row.spans and row.attempts > 1 else 0.0
    latest: list[Any] = [event for event in row.output if event.time >= last_attempt]
    for stream, events in groupby(latest, lambda event: getattr(event, "stream", None)):
        if stream:
            text = "".join(event.text for event in events)
            outputs.append({"output_type": "stream", "name": stream, "text": text})
            continue
        for event in events:
            metadata = dict(event.metadata)
            output: dict[str, Any] = {"output_type": "display_data"}
            if metadata.pop("flownb", None) == "result":
                output = {"output_type": "execute_result", "execution_count": number}
            outputs.append(output | {"data": event.data, "metadata": metadata})
    if row.state == "failed":
        name, _, value = row.error.partition(": ")
        if not name.isidentifier():
            name, value = "FlowError", row.error
        trace = (row.traceback or row.error).splitlines()
        outputs.append({"output_type": "error", "ename": name, "evalue": value, "traceback": trace})
    elif row.state not in ev.SUCCEEDED:
        text = f"flownb: {row.state}{f': {row.error}' if row.error else ''}\n"
        outputs.append({"output_type": "stream", "name": "stderr", "text": text})
    return list(map(from_dict, outputs))
