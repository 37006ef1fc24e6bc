"""The bot as a GitHub Action, with no server and no database."""
