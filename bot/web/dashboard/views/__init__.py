"""Reads what the pages show from the database. Each view is a model, and is also served as JSON."""
