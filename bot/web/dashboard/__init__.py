"""Serves the dashboard: pages rendered on the server, and the same data as JSON."""
