"""Which layer of the compiler fails, by the ladder of backends."""

from workers.investigation.trials import Trials
from workers.messages import Cell, Layer, Override

# Each backend adds one layer to the one before.
LADDER: dict[str, Layer] = {"eager": "dynamo", "aot_eager": "aot_autograd", "inductor": "inductor"}


def locate(cell: Cell, trials: Trials) -> Layer | None:
    """The lowest rung that is bad, if all below it are good."""
    run = trials.observe(cell).compiled
    used = run.backends if run else []
    for backend, layer in LADDER.items():
        if backend == "inductor" and used and backend not in used:
            return None
        as_written = used == [backend] or (not used and backend == "inductor")
        outcome = trials.outcome(cell, None if as_written else Override(arguments={"backend": backend}))
        if outcome != "good":
            return layer if outcome == "bad" else None
    return None
