"""A git repository of torch, made from real releases' Python files, with their differences dealt out."""

import difflib
import random
import re
import subprocess
from collections import defaultdict

# A function, a method or a class begins here, with its decorators.
BLOCK = re.compile(r"(?<=\n\n)(?=(?:    )?(?:def |class |@))")


def python_files(site_packages, folder="torch"):
    paths = sorted((site_packages / folder).rglob("*.py"))
    return {str(path.relative_to(site_packages)): path.read_text(encoding="utf-8") for path in paths}


def make_history(folder, releases, commits=200):
    """`releases` has each version's files, oldest first. So many commits lie between each two tags."""
    subprocess.run(["git", "init", "--quiet", "--initial-branch=main", folder], check=True)
    subprocess.run(["git", "-C", folder, "config", "uploadpack.allowFilter", "true"], check=True)
    stream, numbers, older = [], iter(range(1, 10**6)), None
    for version, files in releases.items():
        for changed in [files] if older is None else _dealt_out(older, files, commits):
            stream += _commit(next(numbers), changed)
        stream.append(f"reset refs/tags/v{version}\nfrom refs/heads/main\n".encode())
        older = files
    subprocess.run(["git", "-C", folder, "fast-import", "--quiet"], input=b"".join(stream), check=True)


def _dealt_out(older, newer, commits):
    """Each commit's files, as they are after it. An empty one is deleted."""
    dice, hands, states = random.Random(0), defaultdict(list), {}
    for file in sorted(file for file in {*older, *newer} if older.get(file) != newer.get(file)):
        old, new = (BLOCK.split(side.get(file, "")) for side in (older, newer))
        opcodes = difflib.SequenceMatcher(None, old, new, autojunk=False).get_opcodes()
        states[file] = ["".join(old[start:end]) for _, start, end, _, _ in opcodes]
        for place, (tag, _, _, start, end) in enumerate(opcodes):
            if tag != "equal":
                hands[dice.randrange(commits)].append((file, place, "".join(new[start:end])))
    for hand in range(commits):
        for file, place, text in hands[hand]:
            states[file][place] = text
        yield {file: "".join(states[file]) for file, _, _ in hands[hand]}


def _commit(number, files):
    message = f"Change {len(files)} files (#{number})"
    moment = 1_700_000_000 + number
    yield f"commit refs/heads/main\ncommitter test <test@example.com> {moment} +0000\n".encode()
    yield _data(message)
    for file, text in files.items():
        yield f"M 100644 inline {file}\n".encode() + _data(text) if text else f"D {file}\n".encode()


def _data(text):
    return b"data %d\n%s\n" % (len(text.encode()), text.encode())
