"""An interpreter that already has torch, such as a contributor's own build, as a cell."""

import json
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

from packaging.version import Version

from workers.environments.environment import Environment
from workers.environments.index import Release
from workers.environments.packages import ALLOWED
from workers.errors import UnusableInputError

PROBE = """
import importlib.metadata, json, os, sys, torch
versions = {each.metadata["Name"].lower(): each.version for each in importlib.metadata.distributions()}
folders = [sys.prefix, sys.base_prefix, os.path.dirname(torch.__path__[0]), *filter(os.path.isdir, sys.path)]
print(json.dumps(["%d.%d" % sys.version_info[:2], {**versions, "torch": str(torch.__version__)}, folders]))
"""


@dataclass(frozen=True)
class OwnBuild:
    program: str
    python: str
    releases: dict[str, Release]
    environment: Environment


def inspect_interpreter(program: str) -> OwnBuild:
    found = shutil.which(program)
    if not found:
        raise UnusableInputError(f"no such interpreter: {program}")
    executable = str(Path(found).absolute())  # not resolved: a virtual environment's is a link
    probe = subprocess.run([executable, "-I", "-c", PROBE], capture_output=True, text=True)
    if probe.returncode or not probe.stdout.endswith("]]\n"):
        raise UnusableInputError(
            f"{program} is no Python that can import torch: {probe.stderr.strip().rpartition(chr(10))[2]}"
        )
    python, versions, paths = json.loads(probe.stdout.splitlines()[-1])
    # A local label keeps it apart from the index's release of the same number.
    torch = Version(versions["torch"])
    versions["torch"] = str(torch) if torch.local else f"{torch}+own"
    releases = {
        name: Release(versions[name], None, frozenset([python]), own=True)
        for name in ALLOWED
        if name in versions
    }
    folders = {Path(path) for path in paths if not Path(path).is_relative_to("/usr")}
    outermost = [folder for folder in folders if not folders & set(folder.parents)]
    environment = Environment(executable, {str(folder): folder for folder in sorted(outermost)})
    return OwnBuild(program, python, releases, environment)
