"""The bot's HTTP side: GitHub's webhook, the runners' reports and the health check."""
