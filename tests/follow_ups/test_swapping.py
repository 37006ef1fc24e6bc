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
