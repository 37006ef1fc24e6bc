"""Serves the bot over HTTP: GitHub's webhook, the runners' API, the dashboard, health and set-up."""
