"""Reads an issue's text into a Report. Nothing here runs code or uses the network."""
