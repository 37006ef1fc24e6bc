"""The bot's settings."""

from workers.settings import Settings


class GitHubSettings(Settings):
    github_url: str = "https://api.github.com"
