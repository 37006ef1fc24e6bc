"""The table of repairs: how each kind edits a script, what it is called, and how far it is trusted."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum

from workers.schema.triage import Repair, RepairName
from workers.script import substitutes
from workers.script.imports import without_import


class RepairStage(IntEnum):
    """Repairs are listed, and applied again, in this order, however they were found."""

    WHOLE_SCRIPT = 0
    UNUSED_IMPORTS = 1
    PACKAGES = 2
    LINES = 3


@dataclass(frozen=True)
class RepairKind:
    """`name` and `change` may use a repair's fields, and {digest} for a short form of its subject."""

    name: str  # its part of a variant's name, which is stored
    change: str  # what the comment says of it
    edit: Callable[[str, Repair], str] = lambda script, repair: script  # some only change how it is run
    stage: RepairStage = RepairStage.LINES
    is_a_guess: bool = False  # it may be wrong, and is then no better than the script without it
    is_as_posted: bool = False  # the script is still one that the reporter ran


def _replace_script(script: str, repair: Repair) -> str:
    return repair.subject


def _add_line(script: str, repair: Repair) -> str:
    return substitutes.with_line(script, repair.line, repair.subject)


REPAIR_KINDS: dict[RepairName, RepairKind] = {
    "earlier": RepairKind(
        "as first posted {digest}",
        "ran the script as it was before a reply changed it",
        _replace_script,
        RepairStage.WHOLE_SCRIPT,
        is_as_posted=True,
    ),
    "linked": RepairKind(
        "as linked {digest}",
        "fetched the script from {source}",
        _replace_script,
        RepairStage.WHOLE_SCRIPT,
        is_as_posted=True,
    ),
    "written": RepairKind(
        "as rewritten {digest}",
        "ran a script from {source}, not the reporter's",
        _replace_script,
        RepairStage.WHOLE_SCRIPT,
    ),
    "left-out": RepairKind(
        "without {subject}",
        "left out the import of {subject}, which it doesn't use",
        lambda script, repair: without_import(script, repair.subject) or script,
        RepairStage.UNUSED_IMPORTS,
        is_as_posted=True,
    ),
    "added": RepairKind("with {subject}", "installed {subject}", stage=RepairStage.PACKAGES, is_a_guess=True),
    "import": RepairKind("with line {line} added", "added the line: {subject}", _add_line, is_as_posted=True),
    "uncomment": RepairKind(
        "with line {line}",
        "uncommented line {line}",
        lambda script, repair: substitutes.with_line_uncommented(script, repair.line),
        is_as_posted=True,
    ),
    "ranks": RepairKind("with ranks: {subject}", "ran it as torchrun --nproc-per-node={subject} would"),
    "process-group": RepairKind(
        "with a process group",
        "started a process group on the CPU: {subject}",
        _add_line,
        is_a_guess=True,
    ),
    "backend": RepairKind("without its backend", "took out its backend, which is not installed"),
    "export": RepairKind(
        "with export.export",
        "called torch.export.export in place of torch.export",
        lambda script, repair: substitutes.with_export_as_a_module(script),
        is_as_posted=True,
    ),
    "input": RepairKind("with {subject}", "made up an input: {subject}", _add_line, is_a_guess=True),
    "random-weights": RepairKind(
        "with random weights",
        "used random weights in place of downloaded ones",
        lambda script, repair: substitutes.with_random_weights(script),
    ),
    "no-checkpoint": RepairKind(
        "without line {line}",
        "skipped the checkpoint on line {line}",
        lambda script, repair: substitutes.without_the_checkpoint(script, repair.line),
        is_a_guess=True,
    ),
    "made-up-file": RepairKind(
        "with line {line} made up {subject}",
        "made up the contents of the file on line {line}",
        lambda script, repair: substitutes.with_made_up_file(script, repair.line, repair.subject),
        is_a_guess=True,
    ),
    "small-config": RepairKind(
        "with a small config",
        "shrank the model's config, as it passed the memory limit",
        lambda script, repair: substitutes.with_small_configs(script),
        is_a_guess=True,
    ),
    "fewer-steps": RepairKind(
        "with fewer steps",
        f"cut its outer loops to {substitutes.FEW_STEPS} steps, as it passed the time limit",
        lambda script, repair: substitutes.with_fewer_steps(script),
        is_a_guess=True,
    ),
    "compiled-generate": RepairKind(
        "with generate compiling",
        "let generate compile by itself on a CPU, as it does on a GPU",
        lambda script, repair: substitutes.with_generate_compiling(script),
    ),
}


def kind_of(repair: Repair) -> RepairKind:
    return REPAIR_KINDS[repair.kind]


def name_and_change(repair: Repair) -> tuple[str, str]:
    """Return its part of a variant's name, and what the comment says of it."""
    kind, fields = kind_of(repair), dict(repair, digest=f"{zlib.crc32(repair.subject.encode()):x}")
    return kind.name.format(**fields).strip(), kind.change.format(**fields)


def in_order(repairs: list[Repair]) -> list[Repair]:
    return sorted(repairs, key=lambda repair: kind_of(repair).stage)
