"""Queries the database for the pages. A *view* is the model that one page shows, also served as JSON."""
