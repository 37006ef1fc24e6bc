"""The bot's part in a sweep. Each step is safe to repeat, so a sweep goes on after any crash."""
