"""The models that pass between the bot, a runner and the sandbox, and that the database stores."""
