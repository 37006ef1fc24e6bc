"""Installs packages outside the allow-list, only from the public index, and each into its own folder.

None of their code runs until the script imports it, and nothing of them enters uv's shared cache.
"""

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
from workers.environments.disk_cache import GB, CacheDir, digest_parts, size_of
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
from workers.environments.interpreters import Environment, Interpreter
from workers.environments.releases import Index
from workers.errors import DownloadError, InfrastructureError, retried

# The environment already has these, in the releases that fit its torch.
PROVIDED = (*TORCH_FAMILY, *TRITONS, "numpy", "setuptools")
PROJECT_NAME = re.compile(r"[a-z0-9]([a-z0-9-]{0,60}[a-z0-9])?")


@dataclass(frozen=True)
class PublicWheels:
    disk: CacheDir
    index: Index
    patterns: Sequence[str]
    max_bytes: float

    def find(self, name: str, version: str | None, date: datetime | None, python: str) -> str | None:
        """Return `name==version` for `version` if it has a wheel, or else for the newest release by `date`.

        Return None if there is none, or if the operator doesn't allow the package. Raises
        InfrastructureError if the index stays down.
        """
        if not self._allows(name):
            return None
        releases = [release for release in self.index.releases(name) if python in release.pythons]
        reported = [release for release in releases if release.version == (version or "").partition("+")[0]]
        usable = [release for release in releases if not (release.yanked or release.is_nightly)]
        dated = [release for release in usable if not (date and release.date and release.date > date)]
        chosen = reported or dated[-1:]
        return f"{name}=={chosen[0].version}" if chosen else None

    @contextmanager
    def added_to(
        self, environment: Environment, pins: Sequence[str], python: str, interpreter: Interpreter
    ) -> Iterator[Environment]:
        """Yield the environment with the pinned packages added. Raises InstallError.

        A package that the environment already has is replaced, without its dependencies. Any other goes last
        on the path, so that it can't shadow anything.
        """
        with ExitStack() as stack:
            mounts, sources = {}, list(environment.sources)
            for position, pin in enumerate(pins):
                replaces = _is_installed(pin.partition("==")[0], environment)
                digest = digest_parts(pin, interpreter, length=16)
                name = f"wheel-{digest}-alone" if replaces else f"wheel-{digest}"
                inside = f"{WHEELS_FOLDER}/{position}"
                mounts[inside] = stack.enter_context(self.disk.using(name))
                self._install_pin(pin, python, interpreter, mounts[inside], no_deps=replaces)
                if replaces:
                    sources.append(inside)
            yield replace(environment, mounts=environment.mounts | mounts, sources=tuple(sources))

    def check_allowed(self, name: str) -> None:
        if not (name in PROVIDED or self._allows(name)):
            raise UninstallableError(f"{name} is not among the wheels that this runner installs")

    def resolve(self, requirements: Sequence[str], provided: Sequence[str], interpreter: Interpreter) -> None:
        """Raise InstallError unless the requirements can be installed together."""
        with self.disk.building() as staging:
            self._pip(["compile", "-o", f"{staging}/pins.txt"], requirements, provided, interpreter, staging)

    def install(
        self,
        requirements: Sequence[str],
        provided: Sequence[str],
        interpreter: Interpreter,
        folder: Path,
        *options: str,
    ) -> None:
        """Install the requirements and their dependencies, except those `provided`, unless `folder` exists.

        Idle environments may be evicted to make room. Raises InstallError.
        """
        with self.disk.building() as staging:
            if folder.exists():  # another trial built it while we waited
                return
            self.disk.make_room(free=2 * self.max_bytes)
            command = ["install", *options, "--target", f"{staging}/packages", "-r"]
            self._pip(command, requirements, provided, interpreter, staging)
            (staging / "packages").rename(folder)

    def _pip(
        self,
        command: list[str],
        requirements: Sequence[str],
        provided: Sequence[str],
        interpreter: Interpreter,
        staging: Path,
    ) -> None:
        """Run a `uv pip` command on `requirements`, with retries. Packages in `provided` are left out."""
        (staging / "wanted.txt").write_text("\n".join(requirements))
        (staging / "provided.txt").write_text("\n".join(provided))
        arguments = ["pip", *command, f"{staging}/wanted.txt", "--python", str(interpreter.executable)]
        arguments += ["--only-binary", ":all:", "--excludes", f"{staging}/provided.txt"]
        what = requirements[0] if len(requirements) == 1 else "the requirements"
        try:
            retried(what, lambda: self._run_uv(staging, *arguments))
        except DownloadError as error:
            raise InfrastructureError(f"the download of {what} keeps failing: {error}") from None

    def _allows(self, name: str) -> bool:
        is_provided = name in PROVIDED and name != "triton"  # a CPU environment has no triton
        if is_provided or not PROJECT_NAME.fullmatch(name):
            return False
        return any(fnmatchcase(name, pattern) for pattern in self.patterns)

    def _install_pin(
        self, pin: str, python: str, interpreter: Interpreter, folder: Path, *, no_deps: bool
    ) -> None:
        name, _, version = pin.partition("==")
        if not self._allows(name):
            raise InstallError(f"{name} is not among the wheels that this runner installs")
        if folder.exists():
            return
        release = next((release for release in self.index.releases(name) if release.version == version), None)
        if release is None:
            raise InstallError(f"{name} {version} is no longer on the public index")
        options = ["--no-deps"] if no_deps else []
        if date := release.date_for(python):
            options += ["--exclude-newer", (date + GRACE).isoformat()]
        self.install([pin], sorted({*PROVIDED} - {name}), interpreter, folder, *options)

    def _run_uv(self, staging: Path, *arguments: str) -> None:
        """Run uv, and kill it if it writes more than `max_bytes`, since it has no such limit itself."""
        command, variables = Installer(self.index.url, staging / "cache").command(None, *arguments)
        deadline, errors = time.monotonic() + SECONDS, staging / "errors"
        with (
            errors.open("w") as output,
            subprocess.Popen(command, env=variables, cwd="/", stderr=output, umask=0o022) as uv,
        ):
            while uv.poll() is None and size_of(staging) <= self.max_bytes and time.monotonic() < deadline:
                time.sleep(0.2)
            uv.kill()
        if size_of(staging) > self.max_bytes:
            raise InstallError(f"with its dependencies it takes over {self.max_bytes / GB:g} GB")
        check_uv(uv.returncode, errors.read_text(errors="replace"), self.disk.root)


def _is_installed(project: str, environment: Environment) -> bool:
    records = environment.folder.glob("venv/lib/*/site-packages/*.dist-info") if environment.folder else ()
    return any(canonicalize_name(record.name.partition("-")[0]) == project for record in records)
