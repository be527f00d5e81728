"""A notebook's cells as tasks, by optimistic concurrency with a fixed serial order.

What a cell will touch is predicted, the cell is executed, what it did touch is validated, and its
result is committed. `docs/architecture.md` follows one cell through these modules.
"""
