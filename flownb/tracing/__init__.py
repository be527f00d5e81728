"""What running code did, and the patches that make it visible."""
