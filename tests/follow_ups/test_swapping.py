"""Replacing definitions in a process that has already imported them."""

import sys
from types import ModuleType

from repro_templates.harness.patching import swap_definitions


def test_a_global_is_replaced_in_the_modules_of_its_package_that_imported_it(monkeypatch):
    modules = {name: ModuleType(name) for name in ("toy.utils", "toy.model", "toy.own", "other")}
    for name, module in modules.items():
        module.__file__, module.convert = f"{name}.py", str if name == "toy.own" else int
        monkeypatch.setitem(sys.modules, name, module)
    source = "def convert(text):\n    return float(text)\n"
    swap_definitions(
        [{"module": "toy.utils", "owner": "", "name": "convert", "source": source, "lines": [5, 5]}]
    )
    assert [type(module.convert("1")) for module in modules.values()] == [float, float, str, int]


def test_what_the_module_cached_with_the_old_code_is_forgotten(monkeypatch):
    module = ModuleType("toy")
    module.__file__ = "toy.py"
    monkeypatch.setitem(sys.modules, "toy", module)
    exec("import functools\nLIMIT = 1\n@functools.cache\ndef table():\n    return [LIMIT]\n", vars(module))
    assert module.table() == [1]
    swap_definitions(
        [{"module": "toy", "owner": "", "name": "LIMIT", "source": "LIMIT = 2", "lines": [2, 2]}]
    )
    assert module.table() == [2]
