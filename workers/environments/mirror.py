"""A bare git mirror of a repository that the operator has configured. None of its code runs on the host."""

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

from workers.environments.disk_cache import CacheDir, locked
from workers.environments.packages import HOMES
from workers.errors import UnusableInputError
from workers.schema.channels import commit_of

MAIN = "refs/default"  # our name for the repository's default branch
GIT_SECONDS = 1800
FILE_BYTES = 3 * 10**6  # the largest file that `file_at` reads
# These override a commit's .gitattributes, which could otherwise make git run the operator's filters.
ATTRIBUTES = "* -filter -export-ignore -export-subst -ident -text -working-tree-encoding\n"
ON_GITHUB = re.compile(r"(?:^|[/@.])github\.com[:/](?P<name>[\w.-]+/[\w.-]+?)(?:\.git)?/?$", re.ASCII)


class GitError(Exception):
    """A git command failed. The message omits git's output and the URL, which may hold a password."""


def parse_repositories(entries: Iterable[str], given_in: str) -> dict[str, str]:
    """Parse entries like 'diffusers=URL' into addresses by package. Errors begin with `given_in`."""
    parts = [entry.partition("=") for entry in entries]
    named = {package.strip().lower().removeprefix("py"): address.strip() for package, _, address in parts}
    if not all(package in HOMES and address for package, address in named.items()):
        raise UnusableInputError(f"{given_in}: each is given as PACKAGE=URL, for one of {', '.join(HOMES)}")
    return {package: _absolute(address) for package, address in named.items()}


def _absolute(address: str) -> str:
    return address if ":" in address else str(Path(address).expanduser().absolute())


@dataclass(frozen=True)
class Mirror:
    """The runner's bare clone of one package's repository. Its methods raise GitError."""

    disk: CacheDir
    package: str
    address: str = field(repr=False)
    interrupted: threading.Event = field(default_factory=threading.Event)
    settings: tuple[tuple[str, str], ...] = field(default=(), repr=False)  # extra git config entries

    @property
    def github_name(self) -> str | None:
        """Return the repository's `owner/repo` on GitHub, or that of a local clone's origin."""
        address = self.address
        if self._local:
            with suppress(GitError):
                address = self.git("config", "--file", str(self._local / "config"), "remote.origin.url")
        match = ON_GITHUB.search(address.strip())
        return match["name"] if match else None

    @property
    def home(self) -> str:
        """Return the `owner/repo` to link to: this repository if it is on GitHub, else the official one."""
        return self.github_name or HOMES[self.package]

    def fetch(self, *ref_prefixes: str) -> None:
        """Fetch the default branch, and any refs that start with one of the prefixes."""
        self._folder.parent.mkdir(mode=0o700, exist_ok=True)
        with locked(self.disk.locks / self._folder.name, fcntl.LOCK_EX):
            self._prepare()
            refs = [f"+HEAD:{MAIN}", *(f"+{prefix}*:{prefix}*" for prefix in ref_prefixes)]
            try:
                self.git("fetch", "--no-tags", "--prune", *self._filter, "origin", *refs)
            except GitError:
                raise GitError(f"git could not fetch {self.package}'s repository") from None

    def release_commits(self, *versions: str) -> list[str]:
        """Fetch and return the commit of each version. Raises GitError if one has no tag."""
        found = self.tagged(versions)
        if lacking := [version for version in versions if version not in found]:
            raise GitError(f"{self.package}'s repository has no tag for {' or '.join(lacking)}")
        return [found[version] for version in versions]

    def tagged(self, versions: Sequence[str]) -> dict[str, str]:
        """Fetch and return the commit of each version that has a tag, or that is itself a commit."""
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
        """Return the number of commits that are in the history of exactly one of the two."""
        return int(self.git("rev-list", "--count", f"{one}...{other}"))

    def changed_files(self, base: str, head: str) -> list[str]:
        return self.git("diff-tree", "-r", "-z", "--name-only", "--no-renames", base, head).split("\0")[:-1]

    def file_at(self, commit: str, file: str) -> str:
        """Return the file's text at the commit, or "" if it doesn't exist there."""
        if not (entry := self.git("ls-tree", commit, "--", file).split()):
            return ""
        if int(self.git("cat-file", "-s", entry[2])) > FILE_BYTES:
            raise GitError(f"a file that it changes is over {FILE_BYTES // 10**6} MB")
        return self.git("cat-file", "blob", entry[2])

    def prefetch(self, commits: str, files: Sequence[str]) -> None:
        """Fetch all versions of the files in a commit range, which git would otherwise fetch one by one."""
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
        """Merge three versions of a text. A conflict gives None, unless `forced` lets `theirs` win."""
        with tempfile.TemporaryDirectory() as folder:
            paths = [Path(folder, name) for name in ("ours", "base", "theirs")]
            for path, text in zip(paths, (ours, base, theirs), strict=True):
                path.write_text(text, encoding="utf-8")
            try:
                return self.git("merge-file", "--stdout", *(["--theirs"] if forced else []), *map(str, paths))
            except GitError:  # its status is the number of conflicts
                return None

    def resolve(self, name: str) -> str | None:
        """Return the full hash of a ref or a commit, or None if the mirror doesn't have it."""
        with suppress(GitError):
            return self.git("rev-parse", "--verify", "--quiet", f"{name}^{{commit}}").strip()
        return None

    def hashes(self, *arguments: str) -> list[str]:
        return self.git("rev-list", *arguments).split()

    def git(self, *arguments: str) -> str:
        """Run a git command in the mirror, and return its output. Raises CancelledError if interrupted."""
        deadline = time.monotonic() + GIT_SECONDS
        with self._start_git(arguments) as process:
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
        """Yield a tar archive of the tree as a stream, because a small commit can unpack to any size."""
        with self._start_git(("archive", tree)) as process:
            assert process.stdout
            yield process.stdout
            process.communicate()
            if process.returncode:
                raise GitError(f"git archive failed in {self.package}'s repository")

    def _prepare(self) -> None:
        """Create the mirror if needed. It shares the objects of a local repository, which saves gigabytes."""
        if self._local:
            try:
                self.hashes("--all", "--no-walk")
            except GitError:  # its history was rewritten, and our refs point to deleted commits
                shutil.rmtree(self._folder, ignore_errors=True)
        attributes = self._folder / "info/attributes"
        if not attributes.exists():  # write it only once, because readers don't take the lock
            self.git("init", "--bare", "--template=")
            alternates = os.fsencode(self._local / "objects") if self._local else b""
            (self._folder / "objects/info/alternates").write_bytes(alternates)
            attributes.parent.mkdir(exist_ok=True)
            attributes.write_text(ATTRIBUTES)

    @property
    def _filter(self) -> list[str]:
        """Return the options that make torch's mirror a partial clone, as a search reads few files."""
        return ["--filter=blob:none"] if self.package == "torch" else []

    @cached_property
    def _upstream(self) -> str | None:
        """Return the URL from which a local partial clone fetches its missing files, if it is one."""
        if not self._local:
            return None
        config = configparser.RawConfigParser(strict=False, allow_no_value=True)
        config.read(self._local / "config")
        return next(
            (remote.get("url") for remote in config.values() if remote.get("promisor") == "true"), None
        )

    @property
    def _variables(self) -> dict[str, str]:
        """Return git's config as environment variables, so that no file holds a URL with a password."""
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
    def _local(self) -> Path | None:
        """Return the source repository's git folder, if it is on this machine."""
        top = Path(self.address.removeprefix("file://"))
        return next(
            (folder.resolve() for folder in (top / ".git", top) if (folder / "objects").is_dir()), None
        )

    @property
    def _folder(self) -> Path:
        # Each address gets its own mirror, because tags and pull request numbers differ between forks.
        digest = hashlib.sha256(os.fsencode(self.address)).hexdigest()[:10]
        return self.disk.root / "repositories" / f"{self.package}-{digest}.git"

    @contextmanager
    def _start_git(self, arguments: tuple[str, ...]) -> Iterator[subprocess.Popen[bytes]]:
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
                    os.killpg(process.pid, signal.SIGTERM)  # SIGTERM lets git remove its lock files
