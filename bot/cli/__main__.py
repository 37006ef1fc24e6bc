"""Supports `python -m bot.cli`, which `serve` uses because `compile-triage` may not be on PATH."""

from bot.cli.main import main

main()
