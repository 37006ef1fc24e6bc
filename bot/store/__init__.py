"""The database layer. Each change of state is one conditional UPDATE, so processes can race for it safely."""
