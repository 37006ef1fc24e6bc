"""Finds the script in a post, and undoes the damage of pasting it. Nothing here runs the script."""
