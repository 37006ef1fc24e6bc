"""A runner: this machine as the bench of an investigation."""

import json
import time
from collections.abc import Callable, Sequence
from dataclasses import replace

from pydantic import ValidationError

from workers.environments.disk import GB, Disk
from workers.environments.index import Index, Release, configured_index
from workers.environments.installer import Installer, InstallError
from workers.environments.pythons import Pythons
from workers.environments.store import PYTHON, Store
from workers.errors import BrokenRunnerError
from workers.investigation.bench import Experiment
from workers.investigation.investigate import investigate
from workers.investigation.plan import USUAL_PYTHON
from workers.messages import Findings, Job, Override, Progress, Trial
from workers.observation import Observation
from workers.sandbox import self_test
from workers.sandbox.bubblewrap import Contents, Sandbox
from workers.settings import RunnerSettings

SCRIPT = "/job/repro.py"
REQUEST = "/job/request.json"
# The harness keeps the time limit itself, and needs a moment to report. Then the sandbox ends it.
GRACE_SECONDS = 15


class Runner:
    def __init__(self, settings: RunnerSettings) -> None:
        self.settings = settings
        self.sandbox = Sandbox(settings.sandbox_user)
        self.disk = Disk(settings.environments.expanduser(), settings.disk_budget_gb * GB)
        self.index = Index(settings.index_url or configured_index())
        self.interpreters = Pythons(self.disk.pythons)
        self.store = Store(self.disk, Installer(self.index.url, self.disk.cache), self.sandbox)
        self.listed: dict[str, list[Release]] = {}

    def check(self) -> None:
        """Raise BrokenRunnerError unless a script can be run safely and compiled."""
        self_test.check_confinement(self.sandbox)
        self_test.check_compiler(self.sandbox)
        self.disk.create()
        self_test.check_readable(self.sandbox, self.disk.ready)

    def investigate(
        self, job: Job, on_progress: Callable[[Progress], None], known: Sequence[Trial] = ()
    ) -> Findings:
        self.check()
        if job.matrix.device == "cuda":
            self_test.check_gpu()
        self.listed.clear()  # a runner lives for months, and releases come out meanwhile
        self._provide_python(job.matrix.python)
        return investigate(job, self, on_progress, known)

    def releases(self, package: str) -> list[Release]:
        if package not in self.listed:
            self.listed[package] = self.index.releases(package)
        return self.listed[package]

    def pythons(self) -> list[str]:
        return self.interpreters.available()

    def observe(self, experiment: Experiment, on_install: Callable[[], None]) -> tuple[Observation, float]:
        cell = experiment.cell
        releases = {
            name: next(release for release in self.releases(name) if release.version == version)
            for name, version in cell.packages.items()
        }
        for name, release in releases.items():
            if cell.python not in release.pythons:
                return Observation(
                    problem=f"{name} {release.version} doesn't support Python {cell.python}"
                ), 0
        interpreter = self.interpreters.find(cell.python)
        assert interpreter
        dates = {name: release.date for name, release in releases.items()}
        try:
            with self.store.open(cell, interpreter, dates, on_install) as environment:
                started = time.monotonic()
                return self._run(experiment, environment), time.monotonic() - started
        except InstallError as error:
            return Observation(problem=f"could not be installed: {error}"), 0

    def _provide_python(self, python: str | None) -> None:
        if self.interpreters.find(python) if python else self.pythons():
            return
        python = python or USUAL_PYTHON
        if not self.interpreters.download(python):
            raise BrokenRunnerError(
                f"no Python {python} with its headers is here, and uv could not download one: "
                f"install python{python}-dev, or that version with pyenv"
            )

    def _run(self, experiment: Experiment, environment: Contents) -> Observation:
        seconds, device = self.settings.trial_seconds, experiment.cell.device
        request = {
            "script": SCRIPT,
            "seconds": seconds,
            "device": device,
            **dict(experiment.override or Override()),
        }
        contents = replace(
            environment,
            files={
                **environment.files,
                SCRIPT: experiment.script.encode(),
                REQUEST: json.dumps(request).encode(),
            },
            variables={**experiment.variables, **environment.variables},
            gpus=device == "cuda",
        )
        command = [PYTHON, "-m", "repro_templates.harness", REQUEST]
        finished = self.sandbox.run(command, contents, seconds + GRACE_SECONDS)
        if finished.limit:
            return Observation(problem=f"the trial met its {finished.limit} limit")
        try:
            return Observation.model_validate_json(finished.stdout)
        except ValidationError:
            return Observation(problem=f"the trial gave no usable report: {finished.complaint}")
