"""Commands, and running a notebook unattended."""
