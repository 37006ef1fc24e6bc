"""The bot's Celery tasks. Each takes at most an id and reads its work from the database, so it may rerun."""
