"""The request that the runner sends to the harness, and the constants that both sides must agree on."""

from __future__ import annotations

import os
import re
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Dict

Json = Dict[str, Any]

# Limits on what leaves the sandbox. The runner rejects an observation that exceeds them.
NAME_LENGTH = 300
TEXT_LENGTH = 4000
MOST_EVENTS = 100
MOST_ERRORS = 10
MOST_WRONG_VALUES = 4  # more wrong values than this have one cause, and which they are varies with the seed
TRACE_BYTES = 600_000  # the zipped TORCH_TRACE log
SHARED_BYTES = 16 << 20  # the kernels and runs that one trial passes on to later trials
LIMITS_IN_A_TRIAL = 6  # all runs of a trial together may take this many times the time limit of one run

# Paths in the sandbox. One that can't mount anything keeps its files under the folder in this variable.
ROOT_VARIABLE = "COMPILE_TRIAGE_SANDBOX_ROOT"
ROOT = os.environ.get(ROOT_VARIABLE, "")
SECCOMP_FILTER = "/harness/seccomp.bpf"  # each fork of a warm process loads this filter
WHEELS = "/wheels"  # holds a folder for each package outside the allow-list
WHEELS_FOLDER = f"{ROOT}{WHEELS}"
CHECKOUT = "/checkout"  # a project's files, read-only
BYTECODE = ".compile-triage-bytecode-{}"  # a folder for each Python version, in a checkout or among wheels
TRACE_FOLDER, TRACE_LOG, TLPARSE = f"{ROOT}/tmp/trace", "trace.log", f"{ROOT}/tools/tlparse"

INDUCTOR_FAILED = 3  # the exit status of `priming` if Inductor doesn't work in the environment
LOAD_INDUCTOR = b"inductor"  # the message that tells a warm process to load Inductor
NOTE_BYTES = 8192  # the longest note that a parked warm process keeps for the next runner
OWN_CODE = "__main__"  # as `Request.covers`, asks for line coverage of the script itself
# This variable tells the child processes of a project's test where to write their reports.
FOLLOWED_RUN = "COMPILE_TRIAGE_FOLLOWED_RUN"
# Most projects need a newer version of this module than an old torch has. One process can hold both.
IMPORTED_ANEW = "typing_extensions"

# A script uses these names to check how many graphs or ops were compiled.
COUNT_OF_GRAPHS = re.compile(r"\b(frame_count|unique_graphs|graph_break)\b")
COUNT_OF_OPS = re.compile(r"\bop_count\b")
OPTIMIZE_NAMES = {"fullgraph": "nopython"}  # torch.compile's arguments, as torch._dynamo.optimize names them
INDUCTOR_ONLY = ("mode", "options")  # arguments of torch.compile that only Inductor accepts
EXPORT_ONLY = ("strict",)  # arguments that are meant for torch.export.export, not torch.compile


@dataclass(frozen=True)
class Request:
    source: str
    seconds: float  # for each run
    output_bytes: int
    seed: int = 0
    side_effects: bool = True  # whether to compare aliasing, state and prints as well as values
    operators_on_trial: bool = False  # whether torch.cond and similar operators count as compiled calls
    share_imports: bool = False  # whether to import torch once, before forking the runs
    cuda: bool = False
    models: str | None = None  # the kind of stand-in for hub models
    arguments: Json = field(default_factory=dict)  # forced on every torch.compile
    settings: Json = field(default_factory=dict)  # config values to set before compiling, by dotted name
    uncompiled: str | None = None  # a function of the script to keep out of the graph
    subsystem: str | None = None  # a subsystem of torch's compiler bisector, to switch off
    keep: int = 0  # how many times the subsystem is applied before it is switched off
    sources: dict[str, str] = field(default_factory=dict)  # files that replace those of a package, by path
    swaps: list[Json] = field(default_factory=list)  # definitions that replace those of a package
    covers: str | None = None  # the package whose line coverage is recorded
    compares_paths: bool = False  # whether to look only for code that the compiler runs and eager doesn't
    trace: bool = False  # whether to return the TORCH_TRACE log
    ranks: int = 0  # how many processes each run the whole script, as under torchrun
    measure: str | None = None  # the cost to measure: "slow", "compile-time" or "memory"
    is_reproducer: bool = False  # whether to run the script just once, without the harness
    project: Json = field(default_factory=dict)  # how to run a project's test; `source` is the test's file
    control_call: int | None = None  # the number of the call that a control run experiments on
    # The work of the job's earlier trials, by name. None if this trial shares no work of that kind.
    kernels: dict[str, str] | None = None
    runs: dict[str, str] | None = None

    @property
    def script(self) -> str:
        if self.project.get("file") and not self.is_reproducer:
            return str(project_root() / self.project["file"])
        return str(Path(tempfile.gettempdir(), "job", "repro.py"))


def project_root() -> Path:
    """Return the writable copy of a project's checkout. The path is fixed, as a test may change TMPDIR."""
    return Path(f"{ROOT}/tmp/project")


def wheel_folders() -> list[str]:
    return sorted(map(str, Path(WHEELS_FOLDER).glob("*")))


def settings_code(settings: Json) -> str:
    """Return Python code that applies the settings. A trial runs this code, and the comment shows it."""
    imports = [f"import {module}" for module in dict.fromkeys(map(module_of, settings))]
    lines = [f"{name} = {value!r}  # just before torch.compile" for name, value in settings.items()]
    return "\n".join([*imports, "", *lines])


def module_of(setting: str) -> str:
    """Return the module to import for a setting: `torch._inductor.config` for its `cpp.simdlen`."""
    package, config, _ = setting.partition(".config.")
    return f"{package}.config" if config else setting.rpartition(".")[0]


def short_guard(guard: str) -> str:
    """Rewrite a guard's source as user code: `L['self']._modules['fc']` becomes `self.fc`."""
    return re.sub(r"\b[LG]\['(\w+)'\]", r"\1", re.sub(r"\._modules\['(\w+)'\]", r".\1", guard))
