"""What the runner asks of the harness."""

from __future__ import annotations

import os
import re
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Dict

Json = Dict[str, Any]

# The runner refuses longer names and texts.
NAME_LENGTH = 300
TEXT_LENGTH = 4000
MOST_EVENTS = 100
MOST_ERRORS = 10
# Priming's exit status where Inductor itself doesn't work.
INDUCTOR_FAILED = 3
COUNT_OF_GRAPHS = re.compile(r"\b(frame_count|unique_graphs|graph_break)\b")
OPTIMIZE_NAMES = {"fullgraph": "nopython"}
# Arguments of torch.compile that other backends refuse.
INDUCTORS_OWN = ("mode", "options")
EXPORTS_OWN = ("strict",)  # arguments of torch.export.export
# A sandbox that can't mount anything has its contents in a folder, which this variable names.
ROOT_VARIABLE = "COMPILE_TRIAGE_SANDBOX_ROOT"
ROOT = os.environ.get(ROOT_VARIABLE, "")
SECCOMP_FILTER = "/harness/seccomp.bpf"  # for the forks of a warm process
WHEELS = "/wheels"  # holds a folder for each package outside the allow-list
WHEELS_FOLDER = f"{ROOT}{WHEELS}"
BYTECODE = ".compile-triage-bytecode-{}"  # by Python, in a project's checkout and in the folder of its wheels
# Most projects need a later one than an old torch has. Two copies of it can live in one process.
IMPORTED_ANEW = "typing_extensions"
CHECKOUT = "/checkout"  # of a project, read-only
FOLLOWED_RUN = (
    "COMPILE_TRIAGE_FOLLOWED_RUN"  # names the folder of a test's run to the processes that it starts
)
TRACE_FOLDER, TRACE_LOG, TLPARSE = f"{ROOT}/tmp/trace", "trace.log", f"{ROOT}/tools/tlparse"
TRACE_BYTES = 600_000  # packed
SHARED_BYTES = 16 << 20  # of the kernels and runs that one trial passes on
LOAD_INDUCTOR = b"inductor"  # a message to a warm process
NOTE_BYTES = 8192  # of what a parked warm process keeps for the next runner
COUNT_OF_OPS = re.compile(r"\bop_count\b")
OWN_CODE = "__main__"  # as the package whose lines are recorded: the script itself
# Where a name that a script lacks is looked for, the likeliest first.
HOMES_OF_NAMES = """
    typing collections functools contextlib dataclasses itertools enum torch.nn torch.func torch.export
    torch.library torch.fx torch.compiler torch._dynamo torch._dynamo.testing torch._subclasses.fake_tensor
    torch.utils._pytree torch.utils._python_dispatch torch.overrides torch.autograd functorch.compile
    torch._dynamo.backends.common torch._inductor.compile_fx torch._inductor.utils torch.nn.parallel
    torch.fx.experimental.symbolic_shapes torch.distributed.tensor torch.distributed._tensor
    torch.distributed.device_mesh torch.distributed.tensor.parallel torch.distributed.fsdp
""".split()  # noqa: SIM905
# All the runs of a trial together get this many times the limit of one.
LIMITS_IN_A_TRIAL = 6


@dataclass(frozen=True)
class Request:
    source: str
    seconds: float  # for each run
    output_bytes: int
    seed: int = 0
    side_effects: bool = True  # whether to compare more than the values: aliasing, state, prints
    operators_on_trial: bool = False  # whether torch.cond and its like count as compiled calls
    share_imports: bool = False  # whether the runs may all fork from one import of torch
    cuda: bool = False
    models: str | None = None  # the kind of stand-in for hub models
    arguments: Json = field(default_factory=dict)  # forced on every torch.compile
    settings: Json = field(default_factory=dict)
    uncompiled: str | None = None  # a function of the script to keep out of the graph
    subsystem: str | None = None  # of torch's compiler bisector, switched off after `keep` applications
    keep: int = 0
    sources: dict[str, str] = field(default_factory=dict)  # files in place of a package's own
    swaps: list[Json] = field(default_factory=list)  # definitions likewise
    covers: str | None = None  # the package whose lines are recorded
    trace: bool = False  # whether TORCH_TRACE is set, and its log wanted
    ranks: int = 0  # processes that each run the whole script, as under torchrun
    measure: str | None = None  # the kind of cost that the trial is for
    is_reproducer: bool = False  # whether the script is run once, by itself
    project: Json = field(default_factory=dict)  # how to run a project's test, whose file `source` is
    control_call: int | None = None  # the call at which a control run departs from eager
    # What the job's earlier trials have left, by name. None if this trial shares nothing of that kind.
    kernels: dict[str, str] | None = None
    runs: dict[str, str] | None = None

    @property
    def script(self) -> str:
        if self.project.get("file") and not self.is_reproducer:
            return str(project_root() / self.project["file"])
        return str(Path(tempfile.gettempdir(), "job", "repro.py"))


def project_root() -> Path:
    """Return where the writable copy of a project's checkout is. A test may move the temporary folder."""
    return Path(f"{ROOT}/tmp/project")


def settings_code(settings: Json) -> str:
    """The lines that make these settings: a trial runs them, and a comment shows them."""
    imports = [f"import {module}" for module in dict.fromkeys(map(module_of, settings))]
    lines = [f"{name} = {value!r}  # just before torch.compile" for name, value in settings.items()]
    return "\n".join([*imports, "", *lines])


def module_of(setting: str) -> str:
    """A setting lives in a module, or in a group of a config module."""
    package, config, _ = setting.partition(".config.")
    return f"{package}.config" if config else setting.rpartition(".")[0]


def short_guard(guard: str) -> str:
    """Write a guard's source as the script would: `self.blocks.0` for `L['self']._modules['blocks']...`."""
    return re.sub(r"\b[LG]\['(\w+)'\]", r"\1", re.sub(r"\._modules\['(\w+)'\]", r".\1", guard))
