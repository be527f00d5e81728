"""`Flow`, `Run`, targets, trees, and the driver that joins scheduler, lanes and store."""
