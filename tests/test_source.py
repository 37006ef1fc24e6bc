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
