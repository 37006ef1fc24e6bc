"""Finds where torch or the standard library defines a name that a script failed to import."""

from __future__ import annotations

import importlib.util
import inspect
import re

from repro_templates.harness.request import Json

MISSING_NAME = re.compile(
    r"name '(?P<name>\w+)' is not defined"
    r"|cannot import name '(?P<imported>\w+)' from '(?P<source>torch[\w.]*)'"
    r"|module '(?P<module>torch[\w.]*)' has no attribute '(?P<attribute>\w+)'"
)
# The modules that are searched for a missing name, the likeliest first.
SEARCHED_MODULES = """
    typing collections functools contextlib dataclasses itertools enum torch.nn torch.func torch.export
    torch.library torch.fx torch.compiler torch._dynamo torch._dynamo.testing torch._subclasses.fake_tensor
    torch.utils._pytree torch.utils._python_dispatch torch.overrides torch.autograd functorch.compile
    torch._dynamo.backends.common torch._inductor.compile_fx torch._inductor.utils torch.nn.parallel
    torch.fx.experimental.symbolic_shapes torch.distributed.tensor torch.distributed._tensor
    torch.distributed.device_mesh torch.distributed.tensor.parallel torch.distributed.fsdp
""".split()  # noqa: SIM905


def find_name(message: str) -> Json | None:
    """Return where to import the name that a NameError, ImportError or AttributeError complains about."""
    match = MISSING_NAME.match(message)
    if not match:
        return None
    name = match["name"] or match["imported"] or match["attribute"]
    wanted_in = match["source"] or match["module"]
    # A plain word, such as `input` or `device`, is as likely the reporter's own variable.
    if not wanted_in and name.islower() and "_" not in name:
        return None
    if match["module"] and _is_a_submodule(wanted_in, name):
        return {"name": name, "module": wanted_in, "found": name, "is_a_module": True}
    # torch often renames a function by adding or dropping a leading underscore.
    renamed = [(wanted_in, other) for other in (f"_{name}", name.lstrip("_")) if wanted_in and other != name]
    for module, found in [*renamed, *((other, name) for other in SEARCHED_MODULES)]:
        if _defines(module, found):
            return {"name": name, "wanted_in": wanted_in, "module": module, "found": found}
    return None


def _is_a_submodule(package: str, name: str) -> bool:
    try:
        return importlib.util.find_spec(f"{package}.{name}") is not None
    except ModuleNotFoundError:  # `package` is a plain module
        return False


def _defines(module: str, name: str) -> bool:
    try:
        value = getattr(importlib.import_module(module), name, None)
    except ImportError:  # not in this release
        return False
    return callable(value) and not inspect.ismodule(value)
