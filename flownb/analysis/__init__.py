"""What code reads, writes and touches; fingerprints of code and data."""
