"""The database layer. Processes claim work with conditional UPDATEs, so they can race for it safely."""
