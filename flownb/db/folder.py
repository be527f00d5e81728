"""These functions find the store's folder, create it and keep it private."""

import os
import sys
from collections.abc import Callable
from pathlib import Path

from flownb.engine.errors import FlowError


class StoreError(FlowError):
    """The store cannot be read or written."""


def store_folder(
    given: str | os.PathLike[str] | None = None,
    *,
    script: Path | None = None,
    is_in_use: Callable[[Path], bool] = Path.exists,
) -> Path:
    """Return the absolute path of `given`, else of `FLOWNB_STORE`, else of `.flownb`.

    That is in the working folder, unless the script has one beside it and this one is not in use.
    """
    if named := given or os.environ.get("FLOWNB_STORE"):
        return Path(named).expanduser().absolute()
    here = Path(".flownb").absolute()
    main = script or getattr(sys.modules.get("__main__"), "__file__", None)
    beside = Path(main).resolve().with_name(".flownb") if main else here
    return beside if beside != here and beside.is_dir() and not is_in_use(here) else here


def prepare(folder: Path) -> Path:
    """Create the folder, for its owner only and ignored by git."""
    try:
        ignore = folder / ".gitignore"
        if not (ignore.exists() and ignore.stat().st_size):  # a full disk leaves it empty
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            ignore.write_text("*\n")
    except OSError as error:
        raise StoreError(
            f"cannot write to the store at {folder}: {error.strerror}. "
            "Set FLOWNB_STORE to a folder that you can write to."
        ) from None
    return folder


def flow_name(notebook: Path, store: Path) -> str:
    """Return the name of a notebook's flow: its path, from the folder that holds the store."""
    is_inside = notebook.is_relative_to(store.parent)
    return (notebook.relative_to(store.parent) if is_inside else notebook).as_posix()
