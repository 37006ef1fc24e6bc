"""Scores `triage` on the issues in benchmarks/cases: python -m benchmarks.verdicts [NAME...]

Each case is a folder. `issue.md` is all that the triage sees. `repro.py` is the clean script behind it, and
`truth.toml` has the right status and the releases on which a plain `python repro.py` fails on a CPU.
A model wrote the issues and labelled their statuses. The exit status is 1 if any verdict is wrong.
"""

import argparse
import json
import subprocess
import sys
import time
import tomllib
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

CASES = Path(__file__).with_name("cases")
RELEASES = ("2.4.1", "2.5.1", "2.6.0")
FLAGS = ("--json", "--device", "cpu", "--python", "3.11", "--versions", f"torch={','.join(RELEASES)}")
# Every other status declines to give a verdict.
VERDICTS = {"reproduced", "known-failure", "not-reproduced", "not-a-compile-bug"}

Grade = Literal["exact", "unsure", "wrong"]
GRADES: tuple[Grade, ...] = ("exact", "unsure", "wrong")


@dataclass(frozen=True)
class Truth:
    """The contents of a case's truth.toml."""

    status: str
    fails_on: list[str]  # an unbroken run of RELEASES
    kind: str | None = None
    by_design: bool = False

    @classmethod
    def of(cls, case: Path) -> "Truth":
        return cls(**tomllib.loads((case / "truth.toml").read_text()))

    def boundaries(self) -> dict[str, str | None]:
        """Return the releases that an exact verdict names."""
        if self.status != "reproduced":
            return dict.fromkeys(["last_good", "first_bad", "fixed_in"])
        before = RELEASES[: RELEASES.index(self.fails_on[0])]
        after = RELEASES[RELEASES.index(self.fails_on[-1]) + 1 :]
        return {
            "last_good": before[-1] if before else None,
            "first_bad": self.fails_on[0] if before else None,
            "fixed_in": after[0] if after else None,
        }


def grade(truth: Truth, found: dict[str, Any]) -> tuple[Grade, list[str]]:
    """Grade the JSON of a triage, and list how it differs from the truth.

    A false claim is wrong. No verdict, or a true one with something missing, is unsure.
    """
    if found["status"] != truth.status:
        is_false = found["status"] in VERDICTS
        return "wrong" if is_false else "unsure", [f"status: {found['status']}, not {truth.status}"]

    expected: dict[str, Any] = truth.boundaries()
    if truth.status == "reproduced":
        expected["kind"] = truth.kind
    # "Not by design" needs proof that the triage often lacks, so only a claim either way is checked.
    if truth.by_design or found["by_design"]:
        expected["by_design"] = truth.by_design

    differing = [key for key in expected if found[key] != expected[key]]
    notes = [f"{key}: {found[key]}, not {expected[key]}" for key in differing]
    if any(_is_false_claim(key, found[key], expected[key]) for key in differing):
        return "wrong", notes
    return "unsure" if differing else "exact", notes


def _is_false_claim(key: str, claimed: Any, expected: Any) -> bool:
    """Tell whether a value that differs from the expected one is false, and not merely missing or vague."""
    if key == "last_good" and expected:  # an older good release only gives a wider range
        return claimed is not None and claimed not in RELEASES[: RELEASES.index(expected)]
    return claimed is not None


def triage(case: Path) -> dict[str, Any]:
    command = [sys.executable, "-m", "bot.cli", "triage", str(case / "issue.md"), *FLAGS]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{case.name}: triage ended with status {done.returncode}\n{done.stderr}")
    return json.loads(done.stdout)


def all_names() -> list[str]:
    return sorted(path.parent.name for path in CASES.glob("*/issue.md"))


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help="a folder of benchmarks/cases; default: all")
    names = parser.parse_args(arguments).names or all_names()
    if unknown := sorted(set(names) - set(all_names())):
        parser.error(f"no such case: {', '.join(unknown)}")

    counts: Counter[Grade] = Counter()
    for name in names:
        started = time.monotonic()
        found = triage(CASES / name)
        seconds = time.monotonic() - started
        result, notes = grade(Truth.of(CASES / name), found)
        counts[result] += 1
        print(f"{name:26} {result:7} {found['status']:18} {seconds:4.0f} s  {'; '.join(notes)}", flush=True)
    print(", ".join(f"{counts[each]} {each}" for each in GRADES))
    return 1 if counts["wrong"] else 0


if __name__ == "__main__":
    sys.exit(main())
