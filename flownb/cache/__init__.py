"""Keys, reasons to run again, stored results and the run journal."""
