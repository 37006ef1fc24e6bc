"""The runner's bare copy of an operator's repository. Nothing in it is ever run here."""

import fcntl
import hashlib
import os
import re
import shutil
import signal
import subprocess
import threading
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

from workers.environments.cache_dir import CacheDir, locked
from workers.environments.packages import HOMES
from workers.errors import UnusableInputError
from workers.schema.channels import commit_of

MAIN = "refs/default"  # our name for the repository's default branch
GIT_SECONDS = 1800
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
                self.git("fetch", "--no-tags", "--prune", "--", self.address, *refs)
            except GitError:
                raise GitError(f"git could not fetch {self.package}'s repository") from None

    def release_commits(self, *versions: str) -> list[str]:
        """Those that the releases' tags name. A version that is a commit names itself."""
        names = {
            version: [commit_of(version) or f"refs/tags/v{version}", f"refs/tags/{version}"]
            for version in versions
        }
        self.fetch(*(tag for version in versions if not commit_of(version) for tag in names[version]))
        found = {version: next(filter(None, map(self.resolve, names[version])), "") for version in versions}
        if lacking := [version for version in versions if not found[version]]:
            raise GitError(f"{self.package}'s repository has no tag for {' or '.join(lacking)}")
        return [found[version] for version in versions]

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
                env=os.environ | {"GIT_TERMINAL_PROMPT": "0"},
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
