"""Finds the script in a post, and mends what pasting did to it. Nothing here runs it."""
