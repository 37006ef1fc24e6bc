"""Where a stranger's script runs."""
