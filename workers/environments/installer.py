"""Installs a cell's packages with uv. It uses only wheels, with dependencies as of the release's date."""

import logging
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Iterator, Mapping
from datetime import datetime, timedelta
from pathlib import Path

from packaging.version import Version
from uv import find_uv_bin

from workers.environments.packages import EXTRAS, LIBRARIES
from workers.environments.releases import Index, Release, nightly_date
from workers.errors import DiskFullError, DownloadError, InfrastructureError, retried
from workers.schema.triage import Cell

log = logging.getLogger(__name__)

# The wheels of a release and of its companions reach the index over several hours.
GRACE = timedelta(days=1)
SECONDS = 3600
TORCH_FAMILY = ["torch", "torchaudio", "torchvision"]
TRITONS = ["triton", "pytorch-triton"]
# The releases that go with torch 2.0. Much older ones declare no bound on torch, but don't work with it.
OLDEST = {"torchaudio": "2.0", "torchvision": "0.15"}

# Patterns in uv's error output.
NO_SOLUTION = re.compile(r"No solution found")
FETCH_FAILED = re.compile(r"Failed to (fetch|download|read metadata)")
REFUSED = re.compile(r"\b(401 Unauthorized|403 Forbidden|404 Not Found|410 Gone)|\(451 ", re.IGNORECASE)
# uv skips a truncated wheel, and may then succeed with an older release.
DAMAGED_WHEEL = re.compile(r"invalid package format: Failed to read from zip file")


class InstallError(Exception):
    """This cell's environment can't be built, though other cells may work."""


class UnsupportedPythonError(InstallError):
    """A release has no wheel for this Python, or can't compile on it."""


class UninstallableError(InstallError):
    """The cell's packages can't be installed, and a retry would not help."""

    def __init__(self, reason: object) -> None:
        super().__init__(f"could not be installed: {reason}")


class ResolutionError(UninstallableError):
    """uv found no set of releases that satisfies all requirements."""


class Installer:
    def __init__(self, index_url: str, cache: Path) -> None:
        self.index_url = index_url
        self.cache = cache

    def install(self, cell: Cell, python: Path, venv: Path, releases: Mapping[str, Release]) -> None:
        """Create the cell's venv. Raises UninstallableError, or InfrastructureError for an outage."""
        try:
            retried(str(cell), lambda: self._build(cell, python, venv, releases))
        except DownloadError as error:
            log.warning("The download of %s failed for the last time: %s", cell, error)
            raise InfrastructureError(
                f"the download of {cell} keeps failing: check the network, or set COMPILE_TRIAGE_INDEX_URL"
            ) from None

    def matching_release(self, cell: Cell, python: Path, torch: Release, package: str) -> str:
        """Resolve which release of torchvision or torchaudio fits this torch, without installing it.

        Raises UninstallableError or DownloadError.
        """
        with tempfile.TemporaryDirectory() as folder:
            wanted = Path(folder, "wanted.txt")
            wanted.write_text(f"torch\n{package}>={OLDEST[package]}")
            command = ["compile", "--python", str(python), "--no-annotate", "-o", f"{folder}/pins.txt"]
            date, cell = torch.date_for(cell.python), cell.model_copy(update={"companions": [package]})
            retried(package, lambda: self._pip(cell, {"torch": torch}, date, *command, str(wanted)))
            pins = dict(re.findall(r"^(\S+)==(\S+)", Path(folder, "pins.txt").read_text(), re.MULTILINE))
        return Version(pins[package]).public

    def _build(self, cell: Cell, python: Path, venv: Path, releases: Mapping[str, Release]) -> None:
        shutil.rmtree(venv, ignore_errors=True)  # uv would keep what a failed try has installed
        self._uv(None, "venv", "--python", str(python), str(venv))

        def install(names: set[str], date: datetime | None) -> None:
            self._pip(cell, releases, date, "install", "--python", str(venv / "bin/python"), *sorted(names))

        dates = {name: release.date_for(cell.python) for name, release in releases.items()}
        # Inductor imports setuptools, which not every release of torch asks for.
        wanted = {*releases, *cell.companions, "numpy", "setuptools"}
        libraries = wanted & set(LIBRARIES)
        # Install torch first, with dependencies as of its date. The libraries add theirs as of their own.
        install(wanted & {"setuptools", *TORCH_FAMILY} if libraries else wanted, dates["torch"])
        if not libraries:
            return
        cutoff = max(filter(None, (dates[name] for name in libraries)), default=None)
        try:
            install(wanted, cutoff)
        except ResolutionError:
            # The library may be older than the first wheels of its dependencies for this Python.
            later = dates["torch"]
            if cutoff is None or later is None or later <= cutoff:
                raise
            log.warning("%s: no solution as of %s; trying torch's date, %s", cell, cutoff, later)
            install(wanted, later)
        for extra in sorted(EXTRAS[name] for name in libraries & EXTRAS.keys()):
            try:
                install({extra}, None)  # no cut-off date, because wheels for a new Python come late
            except ResolutionError as error:
                log.warning("%s goes without %s: %s", cell, extra, error)

    def _pip(self, cell: Cell, releases: Mapping[str, Release], date: datetime | None, *command: str) -> None:
        """Run a `uv pip` command with `releases` pinned, and other packages as of a day after `date`."""
        torch = releases["torch"]
        constraints = [
            f"{name}=={release.version}" + (f"+{release.build}" if release.build else "")
            for name, release in releases.items()
        ]
        if Version(torch.version) < Version("2.3") and "numpy" not in releases:
            constraints.append("numpy<2")  # these releases need it, but don't declare it
        options = ["--only-binary", ":all:"]
        torch_index = torch.index_url if torch.index_url != self.index_url else None
        if torch_index:
            # PyTorch's indexes hold stale copies of common packages, and give no dates.
            options += ["--index-strategy", "unsafe-best-match"]
            constraints += self._companion_constraints(torch, torch_index, {*cell.companions} - {*releases})
        if date:
            options += ["--exclude-newer", (date + GRACE).isoformat()]
            for name in {*releases, *([*TORCH_FAMILY, *TRITONS] if torch_index else [])}:
                options += ["--exclude-newer-package", f"{name}=false"]
        with tempfile.TemporaryDirectory() as folder:
            lists = {"constraints": constraints, "excludes": TRITONS if cell.device == "cpu" else []}
            for name, lines in lists.items():
                Path(folder, f"{name}.txt").write_text("\n".join(lines))
                options += [f"--{name}", f"{folder}/{name}.txt"]
            self._uv(torch_index, "pip", *command, *options)

    def _companion_constraints(self, torch: Release, torch_index: str, wanted: set[str]) -> Iterator[str]:
        """Yield constraints that limit torchvision and torchaudio to releases up to torch's date.

        Without them uv could pick a later release that declares no bound on torch.
        """
        for name in sorted(wanted & OLDEST.keys()):
            offered = Index(torch_index if torch.is_nightly else self.index_url).releases(name)
            dates = {
                release.version: nightly_date(release)
                for release in offered
                if release.is_nightly == torch.is_nightly
            }
            latest = torch.date and torch.date + (timedelta() if torch.is_nightly else GRACE)
            if older := [version for version, date in dates.items() if date and latest and date <= latest]:
                newest = max(map(Version, older))
                # Without the lower bound, a release from the general index would win over any nightly.
                yield f"{name}<={newest}" + (f",>={newest.base_version}.dev0" if torch.is_nightly else "")

    def command(self, torch_index: str | None, *arguments: str) -> tuple[list[str], dict[str, str]]:
        """Return the command line and the environment variables for a call of uv."""
        # Drop most UV_* variables: they could add an index, or switch off the cache's hard links.
        kept = ("UV_HTTP_", "UV_NATIVE_TLS", "UV_SYSTEM_CERTS", "UV_INSECURE_HOST")
        variables = {k: v for k, v in os.environ.items() if not k.startswith("UV_") or k.startswith(kept)}
        variables |= {"UV_DEFAULT_INDEX": self.index_url, "UV_LINK_MODE": "hardlink"}
        variables |= {"UV_INDEX": torch_index} if torch_index else {}
        variables["RUST_LOG"] = "uv_resolver=warn"  # otherwise uv doesn't mention a damaged wheel
        command = [find_uv_bin(), "--no-config", "--quiet", "--cache-dir", str(self.cache), *arguments]
        return command, variables

    def _uv(self, torch_index: str | None, *arguments: str) -> None:
        command, variables = self.command(torch_index, *arguments)
        try:
            done = subprocess.run(
                command, env=variables, cwd="/", capture_output=True, text=True, timeout=SECONDS, umask=0o022
            )
        except subprocess.TimeoutExpired:
            raise InfrastructureError(f"uv took over {SECONDS} seconds: check the network") from None
        check_uv(done.returncode, done.stderr, self.cache.parent)


def check_uv(status: int, stderr: str, disk: Path) -> None:
    """Raise the exception that fits uv's result, if any. Only UninstallableError blames the packages."""
    output = " ".join(stderr.split())
    reason = output[:1000]
    if "No space left" in output:
        raise DiskFullError(f"the disk under {disk} is full")
    if DAMAGED_WHEEL.search(output):
        raise DownloadError(reason)
    if status < 0:
        raise InfrastructureError(f"uv was ended by signal {-status}: check the machine's memory and network")
    if status == 0:
        return
    # Look for a refusal first: uv also finds 'no solution' when the index refuses to list a package.
    if REFUSED.search(output):
        raise UninstallableError(reason)
    if FETCH_FAILED.search(output):
        raise DownloadError(reason)
    if NO_SOLUTION.search(output):
        raise ResolutionError(reason)
    raise UninstallableError(reason)
