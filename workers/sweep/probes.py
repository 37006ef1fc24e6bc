"""Our own watched project, whose tests are scripts: the stand-ins' usages, and the known templates."""

import ast
from functools import cache
from importlib.resources import files

from workers.known import known_failures
from workers.schema.triage import Device
from workers.script.arguments import with_arguments
from workers.script.devices import move_to_cpu

NO_RECOMPILE = "torch._dynamo.config.error_on_recompile = True  # a second call must reuse the first's code"
REMEDIED = ", remedied"


@cache
def probes(device: Device) -> dict[str, str]:
    """The scripts by name. A template fails by design, so it tells nothing until a release fixes it."""
    scripts = {
        f"family {path.name.removesuffix('.py')}": with_arguments(
            path.read_text(encoding="utf-8"), {"fullgraph": True}
        )
        for path in (files("repro_templates") / "usages").iterdir()
        if path.name.endswith(".py")
    }
    for name, known in known_failures().items():
        if not known.script or (known.needs_gpu and device == "cpu"):
            continue
        if not known.of_setup:
            scripts[f"template {name}"] = known.script
        remedied = (
            remedy.applied_to(known.script) for remedy in known.remedies if not remedy.disables_compile
        )
        if script := next(filter(None, remedied), None):
            scripts[f"template {name}{REMEDIED}"] = script
    return {
        name: _called_twice(move_to_cpu(script)[0] if device == "cpu" else script)
        for name, script in sorted(scripts.items())
    }


def fails_by_design(name: str) -> bool:
    return name.startswith("template ") and not name.endswith(REMEDIED)


def _called_twice(script: str) -> str:
    """Repeat what follows the last call of torch.compile, or else the last statement."""
    statements = ast.parse(script).body
    compiling = [index for index, statement in enumerate(statements) if _calls_compile(statement)]
    after = statements[compiling[-1] + 1 :] if compiling else []
    again = [ast.get_source_segment(script, statement) or "" for statement in after or statements[-1:]]
    return "\n".join([script.rstrip(), "", NO_RECOMPILE, *again, ""])


def _calls_compile(statement: ast.stmt) -> bool:
    if isinstance(statement, ast.FunctionDef | ast.ClassDef):
        return False
    calls = (node for node in ast.walk(statement) if isinstance(node, ast.Call))
    return any(ast.unparse(call.func).endswith("compile") for call in calls)
