"""A flow is named after its notebook's file, which may be renamed while no kernel watches."""

from contextlib import suppress

from flownb.cache.keys import Part
from flownb.cache.store import open_store
from flownb.cells.notebook import Notebook
from flownb.db.folder import StoreError
from flownb.engine.context import unobserved


def is_orphan(flow: str, notebook: Notebook) -> bool:
    return flow.endswith((".ipynb", ".py")) and not (notebook.folder.parent / flow).exists()


def take_over_renamed(notebook: Notebook) -> None:
    """Give a new flow the results, history and unfinished run of a vanished one with its code."""
    flow, path = notebook.section.flow, notebook.page.saved.path
    with unobserved(), suppress(StoreError):  # another flow may have another secret
        if not (path and path.exists() and notebook.folder.exists()):
            return
        store = open_store(notebook.folder)
        if store.sql("select 1 from runs where flow = ? limit 1", flow):
            return
        for old in (other for other in store.other_flows(flow) if is_orphan(other, notebook)):
            found = ((c, store.latest(old, c.name + "[" * bool(c.each))) for c in notebook.tasks)
            same = [e.info["parts"].get(Part.CODE) == c.source.digest for c, e in found if e]
            if 2 * sum(same) > len(same):
                store.rename_flow(old, flow)
                return
