"""An investigation as it goes, on standard error: a live line in a terminal, plain lines elsewhere."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import Progress as Display
from rich.progress import SpinnerColumn, TextColumn, TimeElapsedColumn
from rich.text import Text

from bot.writing.terminal import trial_line
from workers.schema.triage import Progress


@contextmanager
def showing_progress() -> Iterator[Callable[[Progress], None]]:
    console = Console(stderr=True, highlight=False)
    columns = SpinnerColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
    with Display(*columns, console=console, transient=True, disable=not console.is_terminal) as display:
        task = display.add_task("Checking the sandbox and listing releases")

        def show(progress: Progress) -> None:
            left = f"; left: {', '.join(progress.remaining)}" if progress.remaining else ""
            display.update(task, description=progress.step + left)
            if progress.trial:
                console.print(trial_line(progress.trial), soft_wrap=True)
            elif progress.step.startswith(("Installing", "Priming")) and not console.is_terminal:
                console.print(Text(progress.step))

        yield show
