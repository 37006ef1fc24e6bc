"""The runner's bare copy of an operator's repository. Nothing in it is ever run here."""

import configparser
import fcntl
import hashlib
import os
import re
import shutil
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path
from typing import IO

from workers.environments.cache_dir import CacheDir, locked
from workers.environments.packages import HOMES
from workers.errors import UnusableInputError
from workers.schema.channels import commit_of

MAIN = "refs/default"  # our name for the repository's default branch
GIT_SECONDS = 1800
FILE_BYTES = 3 * 10**6  # of one that is read as text
# These outrank a commit's own attributes, by which it could have git start the operator's filters.
ATTRIBUTES = "* -filter -export-ignore -export-subst -ident -text -working-tree-encoding\n"
ON_GITHUB = re.compile(r"(?:^|[/@.])github\.com[:/](?P<name>[\w.-]+/[\w.-]+?)(?:\.git)?/?$", re.ASCII)


class GitError(Exception):
    """Its message has neither git's own words nor the address, which may hold a password."""


def parse_repositories(entries: Iterable[str], given_in: str) -> dict[str, str]:
    """Each as 'diffusers=https://github.com/huggingface/diffusers'."""
    parts = [entry.partition("=") for entry in entries]
    named = {package.strip().lower().removeprefix("py"): address.strip() for package, _, address in parts}
    if not all(package in HOMES and address for package, address in named.items()):
        raise UnusableInputError(f"{given_in}: each is given as PACKAGE=URL, for one of {', '.join(HOMES)}")
    return {package: _whole(address) for package, address in named.items()}


def _whole(address: str) -> str:
    return address if ":" in address else str(Path(address).expanduser().absolute())


@dataclass(frozen=True)
class Mirror:
    """Its methods raise GitError."""

    disk: CacheDir
    package: str
    address: str = field(repr=False)
    interrupted: threading.Event = field(default_factory=threading.Event)
    settings: tuple[tuple[str, str], ...] = field(default=(), repr=False)  # of git's configuration

    @property
    def github_name(self) -> str | None:
        """Of the repository, or of the one that a folder was cloned from."""
        address = self.address
        for folder in self._local:
            with suppress(GitError):
                address = self.git("config", "--file", str(folder / "config"), "remote.origin.url").strip()
        match = ON_GITHUB.search(address)
        return match["name"] if match else None

    @property
    def home(self) -> str:
        """Where links lead. A copy that isn't on GitHub is taken for one of the makers' repository."""
        return self.github_name or HOMES[self.package]

    def fetch(self, *beginnings: str) -> None:
        """The default branch, and the refs that begin so. It is no error if there is none."""
        self._folder.parent.mkdir(mode=0o700, exist_ok=True)
        with locked(self.disk.locks / self._folder.name, fcntl.LOCK_EX):
            self._prepare()
            refs = [f"+HEAD:{MAIN}", *(f"+{beginning}*:{beginning}*" for beginning in beginnings)]
            try:
                self.git("fetch", "--no-tags", "--prune", *self._filter, "origin", *refs)
            except GitError:
                raise GitError(f"git could not fetch {self.package}'s repository") from None

    def release_commits(self, *versions: str) -> list[str]:
        found = self.tagged(versions)
        if lacking := [version for version in versions if version not in found]:
            raise GitError(f"{self.package}'s repository has no tag for {' or '.join(lacking)}")
        return [found[version] for version in versions]

    def tagged(self, versions: Sequence[str]) -> dict[str, str]:
        """The commits that the releases' tags name, where there are any. A commit names itself."""
        names = {
            version: [commit_of(version) or f"refs/tags/v{version}", f"refs/tags/{version}"]
            for version in versions
        }
        self.fetch(*(tag for version in versions if not commit_of(version) for tag in names[version]))
        found = {version: next(filter(None, map(self.resolve, names[version])), "") for version in versions}
        return {version: commit for version, commit in found.items() if commit}

    def date_of(self, commit: str) -> datetime:
        return datetime.fromtimestamp(int(self.git("log", "-1", "--format=%ct", commit)), UTC)

    def distance(self, one: str, other: str) -> int:
        """How many commits only one of the two has."""
        return int(self.git("rev-list", "--count", f"{one}...{other}"))

    def changed_files(self, base: str, head: str) -> list[str]:
        return self.git("diff-tree", "-r", "-z", "--name-only", "--no-renames", base, head).split("\0")[:-1]

    def file_at(self, commit: str, file: str) -> str:
        """Empty if the commit has no such file."""
        if not (entry := self.git("ls-tree", commit, "--", file).split()):
            return ""
        if int(self.git("cat-file", "-s", entry[2])) > FILE_BYTES:
            raise GitError(f"a file that it changes is over {FILE_BYTES // 10**6} MB")
        return self.git("cat-file", "blob", entry[2])

    def prefetch(self, commits: str, files: Sequence[str]) -> None:
        """Every state of these files in that range, which a partial clone would fetch one by one."""
        listed = self.git(
            "rev-list", "--objects", "--missing=print", "--no-object-names", commits, "--", *files
        )
        changes = self.git("log", "--raw", "--no-abbrev", "--no-renames", "--format=", commits, "--", *files)
        missing = {line[1:] for line in listed.split() if line.startswith("?")} & set(changes.split())
        if missing:
            remote = "upstream" if self._upstream else "origin"
            self.git(
                "-c", "fetch.negotiationAlgorithm=noop", "fetch", "--no-tags", *self._filter, remote, *missing
            )

    def merged(self, ours: str, base: str, theirs: str, *, forced: bool) -> str | None:
        """`ours` with the changes from `base` to `theirs`. None at a conflict, unless theirs are `forced`."""
        with tempfile.TemporaryDirectory() as folder:
            paths = [Path(folder, name) for name in ("ours", "base", "theirs")]
            for path, text in zip(paths, (ours, base, theirs), strict=True):
                path.write_text(text, encoding="utf-8")
            try:
                return self.git("merge-file", "--stdout", *(["--theirs"] if forced else []), *map(str, paths))
            except GitError:  # its status is the number of conflicts
                return None

    def resolve(self, name: str) -> str | None:
        with suppress(GitError):
            return self.git("rev-parse", "--verify", "--quiet", f"{name}^{{commit}}").strip()
        return None

    def hashes(self, *arguments: str) -> list[str]:
        return self.git("rev-list", *arguments).split()

    def git(self, *arguments: str) -> str:
        deadline = time.monotonic() + GIT_SECONDS
        with self._started(arguments) as process:
            while time.monotonic() < deadline:
                if self.interrupted.is_set():
                    raise CancelledError
                with suppress(subprocess.TimeoutExpired):
                    output = process.communicate(timeout=0.5)[0]
                    if not process.returncode:
                        return output.decode(errors="replace")
                    break
        raise GitError(f"git {arguments[0]} failed in {self.package}'s repository")

    @contextmanager
    def archive(self, tree: str) -> Iterator[IO[bytes]]:
        """As a stream, for a small commit can unfold to any size."""
        with self._started(("archive", tree)) as process:
            assert process.stdout
            yield process.stdout
            process.communicate()
            if process.returncode:
                raise GitError(f"git archive failed in {self.package}'s repository")

    def _prepare(self) -> None:
        """A repository on this machine lends its objects, which spares a copy of gigabytes."""
        lent = [folder / "objects" for folder in self._local]
        if lent:
            try:
                self.hashes("--all", "--no-walk")
            except GitError:  # its history was rewritten, and our refs name what is gone
                shutil.rmtree(self._folder, ignore_errors=True)
        attributes = self._folder / "info/attributes"
        if not attributes.exists():  # once, as others read without the lock
            self.git("init", "--bare", "--template=")
            (self._folder / "objects/info/alternates").write_bytes(b"".join(map(os.fsencode, lent)))
            attributes.parent.mkdir(exist_ok=True)
            attributes.write_text(ATTRIBUTES)

    @property
    def _filter(self) -> list[str]:
        """torch's files come to gigabytes, of which a search reads a few."""
        return ["--filter=blob:none"] if self.package == "torch" else []

    @cached_property
    def _upstream(self) -> str | None:
        """Where a partial clone on this machine gets the files that it lacks."""
        for folder in self._local:
            config = configparser.RawConfigParser(strict=False, allow_no_value=True)
            config.read(folder / "config")
            for section in config.values():
                if section.get("promisor") == "true":
                    return section.get("url")
        return None

    @property
    def _variables(self) -> dict[str, str]:
        """The remotes are given anew each time, so that no file holds a password."""
        remotes = {"origin": self.address} | ({"upstream": self._upstream} if self._upstream else {})
        settings = [(f"remote.{name}.url", address) for name, address in remotes.items()]
        settings += self.settings
        if self._filter:
            settings += [(f"remote.{name}.promisor", "true") for name in reversed(remotes)]
        first = int(os.environ.get("GIT_CONFIG_COUNT") or 0)
        variables = {"GIT_TERMINAL_PROMPT": "0", "GIT_CONFIG_COUNT": str(first + len(settings))}
        for number, (key, value) in enumerate(settings, first):
            variables |= {f"GIT_CONFIG_KEY_{number}": key, f"GIT_CONFIG_VALUE_{number}": value}
        return variables

    @property
    def _local(self) -> list[Path]:
        """The repository's own git folder, if it is on this machine."""
        top = Path(self.address.removeprefix("file://"))
        return [folder.resolve() for folder in (top / ".git", top) if (folder / "objects").is_dir()][:1]

    @property
    def _folder(self) -> Path:
        # Tags and pull requests from one address mean nothing at another.
        digest = hashlib.sha256(os.fsencode(self.address)).hexdigest()[:10]
        return self.disk.root / "repositories" / f"{self.package}-{digest}.git"

    @contextmanager
    def _started(self, arguments: tuple[str, ...]) -> Iterator[subprocess.Popen[bytes]]:
        try:
            process = subprocess.Popen(
                ["git", f"--git-dir={self._folder}", "-c", "log.showSignature=false", *arguments],
                env=os.environ | self._variables,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                process_group=0,
            )
        except OSError:
            raise GitError("the runner has no git") from None
        with process:
            try:
                yield process
            finally:
                if process.poll() is None:
                    os.killpg(process.pid, signal.SIGTERM)  # on which git removes its locks
