"""Writes a project's checkout."""

from pathlib import Path
from textwrap import dedent


def write_checkout(root: Path, files: dict[str, str | bytes]) -> Path:
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content if isinstance(content, bytes) else dedent(content).encode())
    return root
