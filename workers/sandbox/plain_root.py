"""Lays out a sandbox's contents in a plain folder, for the sandboxes that can't mount anything."""

from collections.abc import Sequence
from pathlib import Path

from repro_templates.harness.request import ROOT_VARIABLE
from workers.sandbox.spec import FIXED_VARIABLES, SandboxSpec


class PlainRoot:
    """`root` stands for the sandbox's `/`. It holds the files, `tmp`, and a link for each mount."""

    def __init__(self, root: Path, contents: SandboxSpec) -> None:
        self.root = root
        self.scratch = root / "tmp"
        self._contents = contents
        mounts = {**contents.read_only, **contents.writable}
        self._mounts = {Path(inside): outside for inside, outside in mounts.items()}
        self._files = {Path(inside): data for inside, data in {**contents.files, **contents.programs}.items()}

    def write(self) -> None:
        for inside, data in self._files.items():
            path = self._new_path(inside)
            path.write_bytes(data)
            path.chmod(0o755 if str(inside) in self._contents.programs else 0o644)
        for inside, outside in self._mounts.items():
            if inside != outside:
                self._new_path(inside).symlink_to(outside)
        self.scratch.mkdir(mode=0o700)

    def command(self, command: Sequence[str]) -> list[str]:
        return [self._outside(word) for word in command]

    def variables(self) -> dict[str, str]:
        given = {**FIXED_VARIABLES, **self._contents.variables}
        moved = {name: ":".join(map(self._outside, value.split(":"))) for name, value in given.items()}
        return {**moved, "TMPDIR": str(self.scratch), ROOT_VARIABLE: str(self.root)}

    def _outside(self, word: str) -> str:
        """Return where a path of the sandbox really is. Any other word stays as it is."""
        path = Path(word)
        if not path.is_absolute():
            return word
        # A mount goes by its real path and not by its link, because Python's bytecode is kept by path.
        for inside, outside in self._mounts.items():
            if path.is_relative_to(inside):
                return str(outside / path.relative_to(inside))
        tops = {("tmp",), *(file.parts[1:2] for file in self._files)}
        return f"{self.root}{word}" if path.parts[1:2] in tops else word

    def _new_path(self, inside: Path) -> Path:
        folder = self.root
        for name in inside.parts[1:-1]:
            folder /= name
            if not folder.exists():
                folder.mkdir()
                folder.chmod(0o755)  # whatever the umask, the sandbox's user has to enter
        return folder / inside.name
