"""Stand-ins for the models that a script loads from a hub."""
