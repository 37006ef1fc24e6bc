"""Buries each case's script in 100 lines, minimises it, and triages the result again.

python -m benchmarks.minimise CASE...
"""

import sys
import time
from pathlib import Path

from benchmarks.cases import VERDICT, triage, with_script
from testkit.padding import bury
from workers.follow_ups.minimise.drafts import count_lines


def measure(case: Path) -> bool:
    clean, started = (case / "repro.py").read_text(), time.monotonic()
    buried = triage(case, with_script(case, bury(clean)), "--minimise")
    seconds, minimal = time.monotonic() - started, buried["minimal"]
    if not minimal:
        print(f"{case.name}: {buried['status']}, and no minimal script: {buried['empty_steps']}")
        return False
    again = triage(case, with_script(case, minimal))
    changed = {key: (buried[key], again[key]) for key in VERDICT if buried[key] != again[key]}
    print(
        f"{case.name}: {count_lines(buried['script'])} lines to {count_lines(minimal)}, "
        f"against {count_lines(clean)} in repro.py; {seconds:.0f} s with the triage; "
        f"{'a test' if buried['minimal_test'] else 'no test'}; "
        f"verdict {changed or [buried[key] for key in VERDICT]}\n{minimal}",
        flush=True,
    )
    return not changed and count_lines(minimal) <= 2 * count_lines(clean)


if __name__ == "__main__":
    results = [measure(Path(name)) for name in sys.argv[1:]]
    sys.exit(not all(results) if results else __doc__)
