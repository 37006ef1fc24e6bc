"""The bot's HTTP side: GitHub's webhook, the runners' reports, health, metrics and the set-up page."""
