"""Decides what the bot may claim: each trial's outcome, and the gate that turns trials into a verdict."""
