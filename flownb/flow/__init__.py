"""`Flow`, `Run`, the executor, and the driver that joins scheduler, lanes and cache."""
