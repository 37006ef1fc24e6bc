"""The runner as a service: it claims jobs and sweep rounds from the bot, and reports their results."""
