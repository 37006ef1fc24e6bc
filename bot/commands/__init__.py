"""Slash commands: `table` defines each, `parser` finds them in a comment and `state` applies them."""
