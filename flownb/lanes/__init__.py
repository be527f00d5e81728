"""Running an opaque callable somewhere: the caller's thread, a pool, a loop or a process."""
