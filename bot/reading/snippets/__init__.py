"""Finds the script in a post, and fixes what pasting did to it. Nothing here runs it."""
