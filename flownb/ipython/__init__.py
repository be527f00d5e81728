"""Magics and kernel hooks."""
