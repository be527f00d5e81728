"""What a run would do and why, as text."""

from collections.abc import Collection

from flownb.engine import events as ev
from flownb.flow.progress import Progress


class Why(str):
    """Shows as its own lines, without quotes."""

    __slots__ = ()

    def __repr__(self) -> str:
        return str(self)


def explain(preview: list[ev.Event], tasks: Collection[str] = ()) -> Why:
    progress = Progress(preview)
    lines, current = list(progress.notes), []
    for row in progress.rows.values():
        if row.state == "pending":
            lines.append(f"{row.node.name} ← {row.reason or 'nothing is stored'}")
            lines += [f"    {line}" for line in row.text().splitlines()]
        elif not row.node.plain and (not tasks or row.node.name in tasks):
            current.append(row.node.name)
    if current:
        lines.append(f"up to date: {', '.join(current)}")
    return Why("\n".join(lines) or "there are no tasks")
