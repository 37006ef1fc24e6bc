"""The pydantic models that the bot, the runners and the sandbox exchange, and that the database stores."""
