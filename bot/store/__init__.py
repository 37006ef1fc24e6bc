"""The record of work. Each change of state is one conditional UPDATE, so any process may try it."""
