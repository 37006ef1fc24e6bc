"""Works out how to start what a person calls a test: by pytest, as a script, or through a launcher."""

import ast
import hashlib
import io
import os
import re
import shlex
import tokenize
from itertools import pairwise
from pathlib import Path

from workers.environments.project_files import path_in, read_bytes
from workers.errors import UnusableInputError
from workers.schema.project import Launch

PYTHON = re.compile(r"python[\d.]*")
ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.ASCII | re.DOTALL)
LAUNCHERS = ("torchrun", "accelerate", "bash", "sh")
# The options of pytest whose value may also be the name of a folder or a file of tests.
WITH_A_PATH = ("-k", "-m", "-p", "--ignore", "--deselect", "--rootdir", "--confcutdir", "--basetemp", "--cov")


def digest_of(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:16]


def launch_of(test: str, root: Path) -> tuple[Launch, str]:
    """Return how to start the test, and the text of its file. Raises UnusableInputError."""
    words, variables = _words(test, root), {}
    while words and (assignment := ASSIGNMENT.fullmatch(words[0])) and not _path_of(words[0], root):
        variables[assignment[1]] = assignment[2]
        words = words[1:]
    if not words:
        raise UnusableInputError("name a test, a folder of tests or a script of the project")
    return with_file(_launch(words, root).model_copy(update={"variables": variables}), root)


def with_file(launch: Launch, root: Path) -> tuple[Launch, str]:
    """Return the launch with the first Python file that it names, and the text of that."""
    files = (_path_of(word, root) for word in (*launch.pytest, *launch.script, *launch.command))
    file = next((str(file) for file in files if file and file.suffix == ".py"), None)
    text = _source(root, file) if file else ""
    return launch.model_copy(update={"file": file, "digest": digest_of(text)}), text


def _words(test: str, root: Path) -> list[str]:
    """An id may hold spaces and quotes, in its path or in its parameters, and is then one word."""
    test = test.strip()
    path, _, name = test.partition("::")
    function, _, parameters = name.partition("[")
    if _path_of(path, root) and " " not in function and parameters[-1:] in ("", "]"):
        return [test]
    try:
        return shlex.split(test.replace("\\\n", " "))
    except ValueError as error:
        raise UnusableInputError(f"{test}: {str(error).lower()}") from None


def _launch(words: list[str], root: Path) -> Launch:
    program, *rest = words
    if PYTHON.fullmatch(program) and rest[:2] == ["-m", "pytest"]:
        return _by_pytest(rest[2:], root)
    if PYTHON.fullmatch(program) and rest and not rest[0].startswith("-"):
        return Launch(script=[str(_existing(rest[0], root)), *rest[1:]])
    if PYTHON.fullmatch(program):
        return Launch(command=["python", *rest])
    if program in ("pytest", "py.test"):
        return _by_pytest(rest, root)
    if program in LAUNCHERS and rest:
        return Launch(command=words)
    path = _existing(program, root)
    if path.suffix == ".sh":
        return Launch(command=["bash", str(path), *rest])
    if "::" in program or (root / path).is_dir() or _has_tests(_source(root, str(path))):
        return _by_pytest(words, root)
    return Launch(script=[str(path), *rest])


def _by_pytest(words: list[str], root: Path) -> Launch:
    """Part the selected tests from the options, which go with each of those tests when it runs alone."""
    selected, options = [], []
    for before, word in pairwise(["", *words]):
        path, is_a_value = _path_of(word, root), before in WITH_A_PATH
        if path and not is_a_value and ("::" in word or path.suffix == ".py" or (root / path).is_dir()):
            selected.append(str(path) + "".join(word.partition("::")[1:]))
        else:
            options.append(word)
    return Launch(pytest=selected or ["."], options=options)


def _path_of(word: str, root: Path) -> Path | None:
    """Return the file or folder that a word names, from the checkout's root."""
    name = word.partition("::")[0]
    return Path(os.path.relpath(root / name, root)) if name and path_in(root, name) else None


def _existing(word: str, root: Path) -> Path:
    if path := _path_of(word, root):
        return path
    raise UnusableInputError(f"the project has no file or folder {word.partition('::')[0]}")


def _source(root: Path, file: str) -> str:
    data = read_bytes(root, file) or b""
    try:
        return data.decode(tokenize.detect_encoding(io.BytesIO(data).readline)[0]).replace("\r\n", "\n")
    except (SyntaxError, UnicodeDecodeError):
        raise UnusableInputError(f"the project's {file} is no Python source") from None


def _has_tests(source: str) -> bool:
    """Tell whether a file is pytest's. A training script may have a `test` function, but calls it."""
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError, RecursionError, MemoryError):  # perhaps for a newer Python than ours
        return bool(re.search(r"^\s*def test", source, re.MULTILINE))
    nodes = list(ast.walk(tree))
    functions = (node for node in nodes if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef))
    tests = {function.name for function in functions if function.name.startswith("test")}
    callees = (node.func for node in nodes if isinstance(node, ast.Call))
    called = {getattr(callee, "id", None) or getattr(callee, "attr", None) for callee in callees}
    classes = (node for node in tree.body if isinstance(node, ast.ClassDef))
    inherits_tests = any(each.bases and re.search("^Test|Tests?$", each.name) for each in classes)
    return bool(tests - called) or inherits_tests
