"""The file that a command is about."""

import os
import sys
from contextlib import redirect_stdout, suppress
from pathlib import Path
from typing import Any

from flownb.cli import notebook_file, percent_format
from flownb.cli.request import Request, UsageError
from flownb.db.folder import store_folder
from flownb.engine import events as ev


class SourceFile:
    """A notebook, or a Python file with perhaps the name of its flow: `jobs.py:nightly`."""

    def __init__(self, text: str) -> None:
        head, _, name = text.rpartition(":")
        chosen = head.endswith(".py") and name.isidentifier()
        self.path, self.name = (Path(head), name) if chosen else (Path(text), "")
        if not self.path.is_file():
            cause = "it is a folder" if self.path.is_dir() else "there is no such file"
            raise UsageError(f"cannot read {self.path}: {cause}.")
        self.location = notebook_file.locate(self.path)
        self.is_script = self.path.suffix.lower() == ".py"
        if self.is_script and not chosen:
            with suppress(SyntaxError, ValueError):  # loading it will name the cause
                self.is_script = not percent_format.is_notebook(percent_format.text_of(self.path))

    def load(self) -> Any:
        """Return a script's `Flow`, or else the `NotebookFile`."""
        if not self.is_script:
            return notebook_file.NotebookFile(self.path)
        from flownb.cli import scripts

        with redirect_stdout(sys.stderr):  # stdout may be wanted for JSON or a picture
            return scripts.load(self.path, self.name)

    def store_and_flows(self) -> tuple[Path, list[str]]:
        """Return its store, and the names of its flows there."""
        loaded = self.load()
        return (loaded.folder, [loaded.name]) if self.is_script else (loaded.store, loaded.flows())

    def stop_file_store(self) -> Path:
        """Return the store in which `flownb stop` finds it without loading it."""
        if self.is_script:
            return store_folder(script=self.path, is_in_use=lambda folder: False)
        return notebook_file.store_beside(self.path)

    def preview(self, request: Request) -> list[ev.Event]:
        loaded = self.load()
        if self.is_script:
            from flownb.cli import scripts

            return scripts.work_for(loaded, request).preview()
        from flownb.cli.execution import Execution

        return Execution(loaded, request).preview()

    def check_destinations(self, *paths: Path | None) -> None:
        """Check before the run, so that a night's work is not lost to a slip."""
        given = [path for path in paths if path]
        if len({path.resolve() for path in given}) < len(given):
            raise UsageError("--output and --report are the same file.")
        for path in given:
            if path.exists() and path.samefile(self.path):
                raise UsageError(
                    f"{path} is the input, which is never rewritten. Give another name."
                )
            try:
                path.parent.mkdir(parents=True, exist_ok=True)
            except OSError as error:
                raise UsageError(f"cannot write {path}: {error.strerror}.") from None
            if not os.access(path if path.exists() else path.parent, os.W_OK):
                raise UsageError(f"cannot write {path}: permission denied.")
