"""Runs strangers' code in the sandbox. Has no GitHub key and no database."""
