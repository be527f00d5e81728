"""Cells as tasks: positions, versions and order."""
