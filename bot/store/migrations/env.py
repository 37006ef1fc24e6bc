"""Alembic runs this file, on the connection and inside the transaction that `migrate` opened."""

from alembic import context

from bot.store.tables import Row

context.configure(connection=context.config.attributes["connection"], target_metadata=Row.metadata)
context.run_migrations()
