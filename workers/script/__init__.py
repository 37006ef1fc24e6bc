"""What text is run, and how it differs from the issue's script."""
