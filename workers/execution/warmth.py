"""How far along a warm process may be, and still serve a script as a new process would."""

import ast
import logging
import re
import sys
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal

from workers.script.editing import PARSE_ERRORS
from workers.search.executor import Experiment
from workers.variables import is_allowed
from workers.verdict.failure_rate import FRESH_SEED

log = logging.getLogger(__name__)

# These are read when they are needed. torch reads its own when it is imported.
READ_LATE = r"MASTER_\w+|(?:LOCAL_)?RANK|WORLD_SIZE|TOKENIZERS_PARALLELISM"
ONLY_LOG = {"TORCH_LOGS", "TORCHDYNAMO_VERBOSE"}
# A process that has compiled once has acted on the settings and the tables that such a script may change.
REACHES_INSIDE = re.compile(
    r"torch\._(?!check|dynamo\.(?:reset|disable|graph_break|mark_\w+|exc)\b)"
    r"|from torch import .*\b_|\bconfig\.|set_default|set_num|torch\.backends|mock|patch"
    r"|multiprocessing|distributed|set_float32|deterministic|register_"
)
# Of the code as `ast.unparse` spells it.
USES_VARIABLES = re.compile(
    r"putenv|unsetenv|(?<! in os\.)environb?\b"
    rf"(?!\.get\(|\W{{1,3}}(?:(?:update|setdefault)\W{{1,3}})?(?:{READ_LATE})\b)"
)
WITHOUT_INDUCTOR = re.compile(r"""backend\s*=\s*["'](aot_)?eager["']""")
Warmth = Literal["bare", "imported", "compiled", "cuda"]


@dataclass(frozen=True)
class Start:
    """What a script asks of the process that it starts in."""

    variables: dict[str, str]  # set before it imports any package, so a warm process can begin with them
    sets_others: bool
    reaches_inside: bool

    @property
    def sets_variables(self) -> bool:
        return bool(self.variables) or self.sets_others


@lru_cache(maxsize=32)
def start_of(script: str) -> Start:
    try:
        statements = ast.parse(script).body
        variables, rest = _early_variables(statements)
        code = "\n".join(map(ast.unparse, rest))
    except PARSE_ERRORS as error:  # such as the syntax of a newer Python than the runner's
        log.warning("a script's warm process is chosen by its text: %s", error)
        variables, code = {}, script
    reaches_inside = bool(REACHES_INSIDE.search(code) or variables.keys() - ONLY_LOG)
    return Start(variables, bool(USES_VARIABLES.search(code)), reaches_inside)


def uses_inductor(experiment: Experiment) -> bool:
    """A guess, on which only speed depends."""
    compiles = max(1, len(re.findall(r"\.compile\b", experiment.script)))
    return len(WITHOUT_INDUCTOR.findall(experiment.script)) < compiles and not (
        experiment.ends_in_dynamo or experiment.backend
    )


def warmth_for(experiment: Experiment) -> Warmth | None:
    start = start_of(experiment.script)
    # Other files in place of torch's, and TORCH_TRACE, take effect at its import.
    if start.sets_others or experiment.sources or experiment.trace:
        return None
    if experiment.is_reproducer or not experiment.shares_imports:
        return None
    # The first fresh run gets a second warm process, with addresses and a hash seed of its own, which has
    # done no more than a new one would. Further ones look for what differs between processes.
    if experiment.fresh and experiment.seed != FRESH_SEED:
        return None
    if experiment.cell.device == "cuda":
        return "cuda"
    # Coverage would miss what a first compilation computes and keeps.
    return "imported" if experiment.fresh or experiment.covers or start.reaches_inside else "compiled"


def _early_variables(statements: list[ast.stmt]) -> tuple[dict[str, str], list[ast.stmt]]:
    """The assignments to `os.environ` that the script opens with, and its other statements."""
    variables, rest, is_early = {}, [], True
    for statement in statements:
        if is_early and (assigned := _assigned_variable(statement)):
            variables.update(assigned)
        else:
            rest.append(statement)
            is_early = is_early and _loads_no_package(statement)
    return variables, rest


def _assigned_variable(statement: ast.stmt) -> dict[str, str]:
    match statement:
        case ast.Assign(
            targets=[ast.Subscript(value=mapping, slice=ast.Constant(value=str(name)))],
            value=ast.Constant(value=str(value)),
        ) if ast.unparse(mapping) == "os.environ":
            # Python has read its own by the time that a script sets them.
            can_be_given = is_allowed(name, value) and not name.startswith("PYTHON")
            if can_be_given or (name, value) == ("TORCH_COMPILE_DEBUG", "1"):
                return {name: value}
    return {}


def _loads_no_package(statement: ast.stmt) -> bool:
    match statement:
        case ast.Import(names=names):
            return all(each.name.partition(".")[0] in sys.stdlib_module_names for each in names)
        case ast.ImportFrom(module=str(module)):
            return module.partition(".")[0] in sys.stdlib_module_names
        case ast.Expr(value=ast.Constant()) | ast.Assign(value=ast.Constant()):
            return True
    return False
