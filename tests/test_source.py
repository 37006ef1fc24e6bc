"""Rules for the source as a whole that neither ruff nor the import contracts can check."""

import ast
from collections import defaultdict

PACKAGES = ("bot", "workers", "repro_templates")


def repeated_class_names(root):
    places = defaultdict(list)
    for path in sorted(path for package in PACKAGES for path in (root / package).rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.ClassDef):
                places[node.name].append(f"{path.relative_to(root)}:{node.lineno}")
    return {name: found for name, found in places.items() if len(found) > 1}


def test_no_class_name_is_defined_twice(pytestconfig):
    assert repeated_class_names(pytestconfig.rootpath) == {}


def test_a_repeated_class_name_is_found_across_packages_and_inside_functions(tmp_path):
    for package, text in {"bot": "class Job: ...", "workers": "def make():\n    class Job: ..."}.items():
        (tmp_path / package).mkdir()
        (tmp_path / package / "jobs.py").write_text(text)
    assert repeated_class_names(tmp_path) == {"Job": ["bot/jobs.py:1", "workers/jobs.py:2"]}


# The fields of the findings, of a workaround and of a cause that make a claim.
CLAIMS = {"status", "layer", "place", "culprit"}


def claims_made_in(path):
    """The lines that build findings, overwrite a claim in a copy, or mark something as verified."""
    lines = []
    for node in ast.walk(ast.parse(path.read_bytes())):
        match node:
            case ast.Call(func=ast.Name("Findings")) | ast.keyword("verified", ast.Constant(True)):
                lines.append(node.lineno)
            case ast.keyword("update", ast.Dict(keys, values)):
                given = {getattr(key, "value", None): value for key, value in zip(keys, values, strict=True)}
                if CLAIMS & given.keys() or getattr(given.get("verified"), "value", False):
                    lines.append(node.lineno)
    return lines


def test_only_the_gate_makes_a_claim(pytestconfig):
    root = pytestconfig.rootpath
    paths = [path for package in PACKAGES for path in (root / package).rglob("*.py")]
    makers = {str(path.relative_to(root)) for path in paths if claims_made_in(path)}
    # releases.py words the gate's own boundaries as upgrades and downgrades.
    assert makers == {"workers/verdict/gate.py"}
