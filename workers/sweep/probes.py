"""Scripts of our own that ought to compile: the stand-in families' usages, and the known templates."""

import ast
from functools import cache
from importlib.resources import files

from workers.investigation.devices import move_to_cpu
from workers.known import known_failures
from workers.schema.triage import Device

NO_RECOMPILE = "torch._dynamo.config.error_on_recompile = True  # a second call must reuse the first's code"
REMEDIED = ", remedied"


@cache
def probes(device: Device) -> dict[str, str]:
    """By name. A template fails by design, so it tells nothing until a release has mended it."""
    scripts = {
        f"family {path.name.removesuffix('.py')}": _in_one_graph(path.read_text(encoding="utf-8"))
        for path in (files("repro_templates") / "usages").iterdir()
        if path.name.endswith(".py")
    }
    for name, known in known_failures().items():
        if not known.script or (known.needs_gpu and device == "cpu"):
            continue
        if not known.of_setup:
            scripts[f"template {name}"] = known.script
        remedied = (each.applied_to(known.script) for each in known.remedies if not each.disables_compile)
        if script := next(filter(None, remedied), None):
            scripts[f"template {name}{REMEDIED}"] = script
    return {
        name: _called_twice(move_to_cpu(script)[0] if device == "cpu" else script)
        for name, script in sorted(scripts.items())
    }


def fails_by_design(name: str) -> bool:
    return name.startswith("template ") and not name.endswith(REMEDIED)


def _in_one_graph(script: str) -> str:
    return "".join(
        line.replace(")\n", ", fullgraph=True)\n")
        if "torch.compile(" in line and "fullgraph" not in line
        else line
        for line in script.splitlines(keepends=True)
    )


def _called_twice(script: str) -> str:
    """What follows the last torch.compile is done again. If nothing does, that statement is."""
    statements = [ast.get_source_segment(script, each) or "" for each in ast.parse(script).body]
    last = max(
        (place for place, each in enumerate(statements) if "compile(" in each), default=len(statements)
    )
    again = statements[last + 1 :] or statements[-1:]
    return "\n".join([script.rstrip(), "", NO_RECOMPILE, *again, ""])
