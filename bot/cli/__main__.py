"""`python -m bot.cli`: how `serve` starts its children, as the script may not be on PATH."""

from bot.cli.main import main

main()
