"""Durable work items: the queue, its workers and its reports."""
