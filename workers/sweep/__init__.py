"""A runner's part in a sweep: trying stored repros, and probes of our own, on the versions that are new."""
