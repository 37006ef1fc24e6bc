"""A runner as a service: it takes jobs and sweep rounds from the bot, and reports on them."""
