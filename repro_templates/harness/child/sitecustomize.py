"""Run by Python itself, as a script's child process starts."""

from repro_templates.harness.unrecorded import watch_child

watch_child()
