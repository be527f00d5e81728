"""The lanes in which a call can run: a thread pool, an event loop, processes or a cluster."""
