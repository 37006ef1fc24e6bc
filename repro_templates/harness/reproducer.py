"""Runs a reproducer as a maintainer would: `python repro.py`, in a process that loads nothing of ours."""

from __future__ import annotations

import os
import subprocess
import sys
import sysconfig
from pathlib import Path

from repro_templates.harness.request import WHEELS_FOLDER, Json, Request, project_root

OUR_FOLDER = str(Path(__file__).parents[2])


def run_reproducer(request: Request) -> Json:
    folders = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    if not request.models:  # only stand-ins need our package
        folders = [folder for folder in folders if folder != OUR_FOLDER]
    if wheels := sorted(map(str, Path(WHEELS_FOLDER).glob("*"))):
        folders += [sysconfig.get_path("purelib"), *wheels]  # a wheel hides nothing that is installed
    variables = {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, folders))}
    folder = project_root() if request.project else None
    return {"exit_status": subprocess.call([sys.executable, request.script], env=variables, cwd=folder)}
