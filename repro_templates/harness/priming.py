"""Warms an environment's caches, once and without any script: Python's bytecode, or Inductor's cache seed.

The libraries import lazily, so this also loads the classes and compiler code that a trial will need.
"""

from __future__ import annotations

import contextlib
import importlib
import importlib.util
import os
import re
import subprocess
import sys
from pathlib import Path
from typing import Any

from repro_templates.harness.request import INDUCTOR_FAILED
from repro_templates.harness.sharing import save_seed
from repro_templates.harness.warming import compile_once, import_torch
from repro_templates.models.diffusion.layouts import library_with
from repro_templates.models.families import FAMILIES


def import_usual_classes() -> None:
    names = ["AutoModelForCausalLM", "AutoTokenizer"]
    if importlib.util.find_spec("diffusers"):
        names += [family.pipeline for family in FAMILIES.values()]
        names += [
            name
            for family in FAMILIES.values()
            for part in family.parts.values()
            for name in part.classes.split()
        ]
    for name in dict.fromkeys(names):
        # Whatever fails here fails again in the trial, which reports it.
        with contextlib.suppress(Exception):
            library_with(name)


def prime_inductor() -> None:
    commands: list[list[str]] = []

    def note_compilers(event: str, details: Any) -> None:
        if event == "subprocess.Popen" and "-shared" in details[1]:
            commands.append(list(details[1]))

    sys.addaudithook(note_compilers)
    try:
        compile_once("inductor")
        on_the_cpu = commands[-1]
        if "CUDA_VISIBLE_DEVICES" in os.environ:  # Triton builds its driver's helpers on first use
            compile_once("inductor", "cuda")
    except Exception:
        sys.exit(INDUCTOR_FAILED)
    precompile_header(on_the_cpu)
    save_seed()


def precompile_header(command: list[str]) -> None:
    """Precompile the large header that old releases parse for each kernel. g++ finds the .gch by itself."""
    source = next(Path(word) for word in command if word.endswith(".cpp"))
    header = re.search(r'#include "(/.+\.h)"', source.read_text())
    if header and "-include" not in command:
        compiler = [word for word in command if not re.search(r"^-(o$|[lL]|shared$|Wl)|\.(cpp|so)$", word)]
        subprocess.run([*compiler, "-x", "c++-header", header[1], "-o", f"{header[1]}.gch"])


import_torch()
if sys.argv[1] == "inductor":
    prime_inductor()
else:
    # Whatever fails here fails again in the trial, which reports it.
    for name in sys.argv[2:]:
        with contextlib.suppress(Exception):
            importlib.import_module(name)
    import_usual_classes()
    with contextlib.suppress(Exception):
        compile_once("aot_eager")
