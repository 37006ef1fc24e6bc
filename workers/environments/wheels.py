"""Packages outside the allow-list, from the public index alone. Each has a folder of its own.

No code of a new project runs before the script imports it, and uv keeps nothing of them in its shared cache.
"""

import hashlib
import re
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from datetime import datetime
from fnmatch import fnmatchcase
from pathlib import Path

from packaging.utils import canonicalize_name

from repro_templates.harness.request import WHEELS_FOLDER
from workers.environments.cache_dir import GB, CacheDir, size_of
from workers.environments.installer import (
    GRACE,
    SECONDS,
    TORCH_FAMILY,
    TRITONS,
    Installer,
    InstallError,
    UninstallableError,
    check_uv,
)
from workers.environments.interpreters import Interpreter
from workers.environments.packages import DownloadError, Environment, retried
from workers.environments.releases import Index
from workers.errors import InfrastructureError

# The environment has these, in the releases that go with its torch.
PROVIDED = (*TORCH_FAMILY, *TRITONS, "numpy", "setuptools")
PROJECT_NAME = re.compile(r"[a-z0-9]([a-z0-9-]{0,60}[a-z0-9])?")


@dataclass(frozen=True)
class PublicWheels:
    disk: CacheDir
    index: Index
    patterns: Sequence[str]
    max_bytes: float

    def find(self, name: str, version: str | None, date: datetime | None, python: str) -> str | None:
        """As `name==version`: the reporter's release if it has a wheel, or else that of the date.

        Raises InfrastructureError if the index stays down: that says nothing of the package.
        """
        if not self._allows(name):
            return None
        releases = [release for release in self.index.releases(name) if python in release.pythons]
        theirs = [release for release in releases if release.version == (version or "").partition("+")[0]]
        usable = [release for release in releases if not (release.yanked or release.is_nightly)]
        dated = [release for release in usable if not (date and release.date and release.date > date)]
        chosen = theirs or dated[-1:]
        return f"{name}=={chosen[0].version}" if chosen else None

    @contextmanager
    def added_to(
        self, environment: Environment, pins: Sequence[str], python: str, interpreter: Interpreter
    ) -> Iterator[Environment]:
        """Raises InstallError.

        Another release of a project that the environment has takes its place, without dependencies.
        Any other project goes last on the path, so that it can hide nothing.
        """
        with ExitStack() as stack:
            mounts, sources = {}, list(environment.sources)
            for position, pin in enumerate(pins):
                replaces = _is_installed(pin.partition("==")[0], environment)
                digest = hashlib.sha256(repr((pin, interpreter)).encode()).hexdigest()[:16]
                name = f"wheel-{digest}-alone" if replaces else f"wheel-{digest}"
                inside = f"{WHEELS_FOLDER}/{position}"
                mounts[inside] = stack.enter_context(self.disk.using(name))
                self._provide(pin, python, interpreter, mounts[inside], is_alone=replaces)
                if replaces:
                    sources.append(inside)
            yield replace(environment, mounts=environment.mounts | mounts, sources=tuple(sources))

    def check_allowed(self, name: str) -> None:
        if not (name in PROVIDED or self._allows(name)):
            raise UninstallableError(f"{name} is not among the wheels that this runner installs")

    def resolve(self, requirements: Sequence[str], provided: Sequence[str], interpreter: Interpreter) -> None:
        """Raise InstallError unless these can be installed together."""
        with self.disk.building() as workshop:
            self._pip("compile", requirements, provided, interpreter, workshop, "-o", f"{workshop}/pins.txt")

    def install(
        self, requirements: Sequence[str], provided: Sequence[str], interpreter: Interpreter, folder: Path
    ) -> None:
        """Install today's releases, and all that they need but `provided`. Raises InstallError."""
        with self.disk.building() as workshop:
            if folder.exists():  # another trial built it while we waited
                return
            self.disk.make_room(free=2 * self.max_bytes)
            packages = workshop / "packages"
            self._pip("install", requirements, provided, interpreter, workshop, "--target", str(packages))
            packages.rename(folder)

    def _pip(
        self,
        command: str,
        requirements: Sequence[str],
        provided: Sequence[str],
        interpreter: Interpreter,
        workshop: Path,
        *options: str,
    ) -> None:
        (workshop / "wanted.txt").write_text("\n".join(requirements))
        (workshop / "provided.txt").write_text("\n".join(provided))
        arguments = ["pip", command, *options, "--python", str(interpreter.executable)]
        arguments += ["--only-binary", ":all:"]
        arguments += ["--excludes", f"{workshop}/provided.txt", *(["-r"] if command == "install" else [])]
        try:
            retried("requirements", lambda: self._install(workshop, *arguments, f"{workshop}/wanted.txt"))
        except DownloadError as error:
            raise InfrastructureError(f"the download of the requirements keeps failing: {error}") from None

    def _allows(self, name: str) -> bool:
        is_project = PROJECT_NAME.fullmatch(name) and name not in {*PROVIDED} - {
            "triton"
        }  # a CPU's torch has none
        return bool(is_project) and any(fnmatchcase(name, pattern) for pattern in self.patterns)

    def _provide(
        self, pin: str, python: str, interpreter: Interpreter, folder: Path, *, is_alone: bool
    ) -> None:
        name, _, version = pin.partition("==")
        if not self._allows(name):
            raise InstallError(f"{name} is not among the wheels that this runner installs")
        if folder.exists():
            return
        release = next((release for release in self.index.releases(name) if release.version == version), None)
        if release is None:
            raise InstallError(f"{name} {version} is no longer on the public index")
        with self.disk.building() as workshop:
            if folder.exists():  # another trial built it while we waited
                return
            self.disk.make_room(free=2 * self.max_bytes)
            (workshop / "provided.txt").write_text("\n".join({*PROVIDED} - {name}))
            options = ["--only-binary", ":all:", "--excludes", str(workshop / "provided.txt")]
            options += ["--python", str(interpreter.executable), "--target", str(workshop / "packages")]
            options += ["--no-deps"] if is_alone else []
            date = release.date_for(python)
            options += ["--exclude-newer", (date + GRACE).isoformat()] if date else []
            try:
                retried(pin, lambda: self._install(workshop, "pip", "install", *options, pin))
            except DownloadError as error:
                raise InfrastructureError(f"the download of {pin} keeps failing: {error}") from None
            (workshop / "packages").rename(folder)

    def _install(self, workshop: Path, *arguments: str) -> None:
        """uv has no limit on size, so it is watched."""
        command, variables = Installer(self.index.url, workshop / "cache").command(None, *arguments)
        deadline, errors = time.monotonic() + SECONDS, workshop / "errors"
        with (
            errors.open("w") as output,
            subprocess.Popen(command, env=variables, cwd="/", stderr=output, umask=0o022) as uv,
        ):
            while uv.poll() is None and size_of(workshop) <= self.max_bytes and time.monotonic() < deadline:
                time.sleep(0.2)
            uv.kill()
        if size_of(workshop) > self.max_bytes:
            raise InstallError(f"with its dependencies it takes over {self.max_bytes / GB:g} GB")
        check_uv(uv.returncode, errors.read_text(errors="replace"), self.disk.root)


def _is_installed(project: str, environment: Environment) -> bool:
    records = environment.folder.glob("venv/lib/*/site-packages/*.dist-info") if environment.folder else ()
    return any(canonicalize_name(record.name.partition("-")[0]) == project for record in records)
