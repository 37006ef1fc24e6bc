"""Checks the script's custom ops as torch.library.opcheck does, on the arguments that they really got."""

from __future__ import annotations

import contextlib
import importlib
import re
import traceback
from typing import Any, Callable, Iterator

from repro_templates.harness.errors import HARNESS
from repro_templates.harness.request import NAME_LENGTH, Json

MOST_SAMPLES = 8
# Any other failure is of the check itself, such as on a dtype that it can't compare.
BROKEN = re.compile(
    r"is not defined (as mutable|to alias)|alias.* unexpectedly|When comparing the output|no fake impl"
)


def watch_definitions(library: Any, script: str, defined: set[str]) -> None:
    """Note each op that the script defines. A library's ops are not the reporter's to get right."""
    original = library.Library.define

    def define(self: Any, schema: str, *args: Any, **kwargs: Any) -> Any:
        files = [frame.filename for frame in traceback.extract_stack()]
        outside = [
            file
            for file in files
            if "/torch/" not in file and HARNESS not in file and "/functools" not in file
        ]
        if outside[-1:] == [script]:
            defined.add(
                f"{self.ns}::{schema.partition('(')[0].rpartition('::')[2].partition('.')[0].strip()}"
            )
        return original(self, schema, *args, **kwargs)

    library.Library.define = define


def collect_samples(
    defined: set[str], in_call: Callable[[], bool], samples: list[Any], changed: dict[str, str]
) -> Any:
    """Return a dispatch mode that copies the arguments of those ops in compiled calls.

    `changed` gains each variable of the script's that an op changes although its schema calls it pure.
    """
    from torch.utils._python_dispatch import TorchDispatchMode

    class Collector(TorchDispatchMode):  # type: ignore[misc]
        def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            is_wanted = in_call() and operator._schema.name in defined
            if not is_wanted or sum(sample[0] is operator for sample in samples) >= MOST_SAMPLES:
                return operator(*args, **(kwargs or {}))
            samples.append((operator, _copied((args, kwargs or {}))))
            before = _python_state()
            result = operator(*args, **(kwargs or {}))
            if not operator._schema.is_mutable:
                changed.update((name, operator._schema.name) for name, _ in _python_state() - before)
            return result

    return Collector()


def undeclared_effect(changed: dict[str, str], side_effects: list[Json]) -> Json | None:
    """Return the op that makes the state which differs. The compiler may drop or repeat a pure op."""
    for name in (effect.get("subject") for effect in side_effects):
        if name in changed:
            detail = (
                f"it changes {name}, but its schema declares no effect, so the compiler may drop or repeat it"
            )
            return {"operator": changed[name][:NAME_LENGTH], "detail": detail}
    return None


def _python_state() -> set[tuple[str, str]]:
    from repro_templates.harness.leaves import PLAIN, Invocation

    state = Invocation(None, (), {}).state()
    return {(name, repr(value)) for name, value in state if type(value) in (*PLAIN, str)}


def broken_contracts(samples: list[Any]) -> Iterator[tuple[str, str]]:
    """Each op's name, and what the check says of it."""
    for operator, arguments in samples:
        for check in _checks():
            args, kwargs = _copied(arguments)
            try:
                with check():
                    operator(*args, **kwargs)
            except Exception as error:
                if BROKEN.search(str(error)):
                    yield operator._schema.name, str(error)


def _checks() -> Iterator[Callable[[], Any]]:
    with contextlib.suppress(ImportError):  # torch 2.0 has it among its tests
        yield importlib.import_module("torch._subclasses.schema_check_mode").SchemaCheckMode
    yield importlib.import_module("torch._subclasses").CrossRefFakeMode


def _copied(arguments: Any) -> Any:
    import torch
    from torch.utils._pytree import tree_map

    return tree_map(lambda leaf: leaf.detach().clone() if isinstance(leaf, torch.Tensor) else leaf, arguments)
