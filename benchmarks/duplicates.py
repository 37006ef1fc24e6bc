"""Which cases are called duplicates of each other, and whether a reworded copy of one is.

python -m benchmarks.duplicates RESULTS CASE... [--reword CASE]...

Each case's JSON is kept in RESULTS, and one that is there is not triaged again.
"""

import argparse
import ast
import itertools
import json
from pathlib import Path

from benchmarks.cases import triage
from workers.follow_ups.duplicates import are_alike
from workers.schema.triage import Findings


def reworded(case: Path, result: dict) -> str:
    """Another person's report: other prose, other names, its lines elsewhere, and no traceback."""
    tree = ast.parse((case / "repro.py").read_text())
    nodes = list(ast.walk(tree))
    own = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    own |= {node.arg for node in nodes if isinstance(node, ast.arg)} - {"self"}
    own |= {node.name for node in tree.body if isinstance(node, ast.FunctionDef | ast.ClassDef)}
    own -= {node.attr for node in nodes if isinstance(node, ast.Attribute)}  # such as a class's constant
    names = {name: f"thing{number}" for number, name in enumerate(sorted(own))}
    for node, field in itertools.product(nodes, ("id", "arg", "name")):
        if not isinstance(node, ast.keyword | ast.alias) and getattr(node, field, None) in names:
            setattr(node, field, names[getattr(node, field)])
    script = f'"""Cut down from our service."""\nimport sys\n\nprint(sys.platform)\n{ast.unparse(tree)}\n'
    symptom = {"wrong-result": "gives a wrong result", "crash": "segfaults"}.get(result["kind"], "fails")
    versions = "\n".join(f"{name}=={each}" for name, each in result["baseline"]["packages"].items())
    return (
        f"# Our job {symptom} once it is compiled\n\nEager is fine. With torch.compile it {symptom}."
        f"\n\n```python\n{script}```\n\n```\n{versions}\n```\n"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("cases", type=Path, nargs="+")
    parser.add_argument("--reword", type=Path, action="append", default=[])
    given = parser.parse_args()
    given.results.mkdir(exist_ok=True)
    results = {}
    for case in dict.fromkeys([*given.cases, *given.reword]):
        saved = given.results / f"{case.name}.json"
        if not saved.exists():
            saved.write_text(json.dumps(triage(case, (case / "issue.md").read_text())))
        results[case.name] = json.loads(saved.read_text())
    findings = {name: Findings.model_validate(result) for name, result in results.items()}
    pairs = list(itertools.combinations(findings, 2))
    alike = [pair for pair in pairs if are_alike(*(findings[name] for name in pair))]
    print(f"{len(alike)} of {len(pairs)} pairs are called duplicates: {alike}", flush=True)
    for case in given.reword:
        copy = triage(case, reworded(case, results[case.name]), "--duplicates-in", str(given.results))
        print(f"a copy of {case.name}: {copy['status']}, like {copy['duplicates']}", flush=True)


if __name__ == "__main__":
    main()
