"""Issues with known answers: a folder for each, with `issue.md`, its clean `repro.py` and `truth.json`."""

import json
import re
import subprocess
import sys
from pathlib import Path
from typing import Any

FENCED_SCRIPT = re.compile(r"^```(?:python|py)\n.*?^```", re.MULTILINE | re.DOTALL)
VERDICT = ("status", "kind", "package", "last_good", "first_bad", "fixed_in", "layer")


def triage(case: Path, issue: str, *flags: str) -> dict[str, Any]:
    """The JSON for this text, on the case's matrix."""
    truth = json.loads((case / "truth.json").read_text())
    versions = {**truth["pins"], truth["package"]: ",".join(truth["matrix"])}
    command = [sys.executable, "-P", "-m", "bot.cli", "triage", "-", "--json", "--python", truth["python"]]
    command += [f"--versions={package}={listed}" for package, listed in versions.items()]
    done = subprocess.run([*command, *flags], input=issue, stdout=subprocess.PIPE, text=True, check=True)
    result: dict[str, Any] = json.loads(done.stdout)
    return result


def with_script(case: Path, script: str) -> str:
    """The case's issue, with this in place of its first script and without the others."""
    scripts = iter([f"```python\n{script}```"])
    issue, count = FENCED_SCRIPT.subn(lambda _: next(scripts, ""), (case / "issue.md").read_text())
    if not count:
        sys.exit(f"{case.name}: its issue has no fenced Python")
    return issue
