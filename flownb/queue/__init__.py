"""This package holds the durable work queue, its workers and its reports."""
