"""Runs one trial in a new process: `python -m repro_templates.harness`."""

from repro_templates.harness.trial import answer_request

answer_request()
