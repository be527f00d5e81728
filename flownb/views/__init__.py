"""A run's events as graph, timeline, table and widgets."""
