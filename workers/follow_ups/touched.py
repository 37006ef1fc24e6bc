"""Whether a script executes code that a pull request changes."""

import re
from dataclasses import dataclass, replace

from workers.environments.mirror import Mirror
from workers.follow_ups.cause.definitions import Definition, SourceFile
from workers.follow_ups.hotpatch import wheel_files
from workers.follow_ups.overlays import Overlay

HUNK = re.compile(r"^@@ -(\d+)(?:,(\d+))? .*\n((?:[-+\\].*\n)*)", re.MULTILINE)
# Outside a function, these lines do nothing until a changed function uses them.
INERT = re.compile(r"[-+](\s.*|#.*|[)\]].*|(import|from|def|class) .*|)|\\.*")


@dataclass(frozen=True)
class FileChange:
    file: str  # from site-packages
    text: str  # on the base
    functions: frozenset[str] = frozenset()
    is_outside_functions: bool = False  # a new method, say, or an import
    runs_at_import: bool = False  # a constant, a registration, or a file that is not Python


def file_changes(mirror: Mirror, base: str, head: str) -> list[FileChange]:
    """Of the package's own files. Only the base's text is parsed, as the head's is a stranger's."""
    inside = re.compile(rf"(?:src/)?({mirror.package}/.*)(?<!\.md)(?<!\.pyi)", re.DOTALL)
    changes = []
    for path in filter(None, map(inside.fullmatch, mirror.changed_files(base, head))):
        source = SourceFile(mirror.file_at(base, path[0]) if path[0].endswith(".py") else "")
        change = FileChange(path[1], source.text, runs_at_import=not path[0].endswith(".py"))
        functions = [each for each in source.definitions.values() if each.kind == "function"]
        diff = (
            mirror.git("diff-tree", "--patch", "--unified=0", base, head, "--", path[0])
            if source.text
            else ""
        )
        for first, count, lines in HUNK.findall(diff):
            start, end = int(first), int(first) + max(1, int(count or 1)) - 1
            touched = [each for each in functions if each.start < end and start <= each.end]
            change = replace(change, functions=change.functions | {each.name for each in touched})
            # Lines that are added after a function's last one may be its own, or may be the next thing.
            if not any(each.start < start and end < each.end + (count != "0") for each in touched):
                is_inert = all(map(INERT.fullmatch, lines.splitlines())) and bool(functions)
                change = replace(
                    change, is_outside_functions=True, runs_at_import=change.runs_at_import or not is_inert
                )
        changes.append(change)
    return changes


def is_touched(overlay: Overlay, base: str, changes: list[FileChange]) -> bool:
    """True also where that can't be told, as after a crash."""
    if not changes or any(change.runs_at_import for change in changes):
        return bool(changes)
    repro, cell = overlay.repro, overlay.cell(base)
    experiment = replace(
        repro.trials.experiment(cell, None, repro.trials.rate.seeds[0]), covers=overlay.package
    )
    coverage = repro.trials.pool.executor.observe(
        replace(experiment, fresh=False), lambda _: None
    ).observation.coverage
    ran = [change for change in changes if coverage.get(change.file)]
    is_torch = overlay.package == "torch"  # which ran as its wheel has it, with other line numbers
    texts = wheel_files(cell, repro, [each.file for each in ran]) if is_torch else [each.text for each in ran]

    def has_run(change: FileChange, definition: Definition) -> bool:
        return definition.name in change.functions and not coverage[change.file].keys().isdisjoint(
            definition.body_lines
        )

    return not coverage or any(
        change.is_outside_functions
        or any(has_run(change, each) for each in SourceFile(text).definitions.values())
        for change, text in zip(ran, texts, strict=True)
    )
