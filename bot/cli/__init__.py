"""The compile-triage command."""
