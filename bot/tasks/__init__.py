"""The control tasks. Each takes an id and asks the database what is owed, so any may run at any time."""
