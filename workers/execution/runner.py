"""A runner: this machine as the executor of an investigation.

Gives a timed trial the machine to itself, among all runners that share an environments folder.
"""

import fcntl
import logging
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from datetime import datetime
from functools import cached_property, partial
from pathlib import Path

from packaging.version import Version

from repro_templates.harness.request import IMPORTED_ANEW
from workers.environments.cache_dir import GB, CacheDir, locked
from workers.environments.commits import Commits
from workers.environments.installer import (
    Installer,
    InstallError,
    ResolutionError,
    UninstallableError,
    UnsupportedPythonError,
)
from workers.environments.interpreters import LocalTorch, Pythons
from workers.environments.mirror import Mirror, parse_repositories
from workers.environments.packages import DownloadError, Environment, is_pinned_wheel
from workers.environments.projects import Projects
from workers.environments.releases import AvailableReleases, Index, Release
from workers.environments.repositories import GitSource, Repositories
from workers.environments.store import EnvironmentStore, compile_bytecode
from workers.environments.wheels import PublicWheels
from workers.errors import InfrastructureError, UnusableInputError
from workers.execution.trial_runner import TrialRunner, uses_inductor
from workers.follow_ups.steps import Budgets, follow_up
from workers.hub import Hub, LostFilesError
from workers.sandbox import choice
from workers.sandbox.choice import choose_sandbox
from workers.sandbox.gpus import Gpu, Gpus
from workers.sandbox.plain_root import Unconfined
from workers.schema.channels import release_under
from workers.schema.follow_up import FollowUp, FollowUpResult
from workers.schema.observation import Observation
from workers.schema.triage import Activity, Cell, Device, Findings, Job, Matrix, Progress, Trial
from workers.search.executor import Experiment, TrialResult
from workers.search.investigate import investigate
from workers.search.plan import USUAL_PYTHON
from workers.search.trials import TrialPool
from workers.settings import PREFIX, RunnerSettings
from workers.sweep.executor import Uninstallable

log = logging.getLogger(__name__)


@contextmanager
def turn(locks: Path, *, alone: bool) -> Iterator[None]:
    with ExitStack() as stack:
        if locks.is_dir():  # a runner with a local torch alone has no such folder
            # Whoever waits to be alone holds the gate, or others would pass it for ever.
            with locked(locks / "gate", fcntl.LOCK_EX):
                stack.enter_context(locked(locks / "machine", fcntl.LOCK_EX if alone else fcntl.LOCK_SH))
        yield


# What a small trial and its warm process take together.
TRIAL_GB = 1.5


class Runner:
    def __init__(
        self,
        settings: RunnerSettings,
        *,
        own: LocalTorch | None = None,
        confined: bool = True,
        repositories: Mapping[str, str] | None = None,
        keeps_traces: bool = False,
        parks: bool = False,
        git_source: Callable[[str], GitSource] | None = None,
    ) -> None:
        """`repositories` go before those of the settings. `parks`: warm processes pass to the next runner.

        `git_source` tells where to fetch a repository whose own tests a job names.
        """
        self.warm_seconds = settings.warm_minutes * 60 if parks and confined and not own else 0
        self.budgets = Budgets(settings.minimise_seconds, settings.cause_seconds)
        self.keeps_traces = keeps_traces and confined
        self.own = own
        self.confined = confined
        self.sandbox = choose_sandbox(settings.sandbox_user) if confined else Unconfined()
        self.disk = CacheDir(settings.environments.expanduser(), settings.disk_budget_gb * GB)
        self.offers = AvailableReleases.of(settings)
        self.interpreters = Pythons(self.disk.downloads, in_place=not self.sandbox.can_mount)
        self.store = EnvironmentStore(
            self.disk, Installer(self.offers.index.url, self.disk.cache), self.sandbox
        )
        self.wheels = PublicWheels(
            self.disk,
            Index(settings.public_index_url),
            settings.wheels.lower().replace(",", " ").split(),
            settings.wheel_gb * GB,
        )
        self.hub = Hub(self.disk.root / "hub")
        self.trials = TrialRunner(
            settings, self.sandbox, forks=self.sandbox.can_fork and settings.warm_processes
        )
        lent = Repositories(self.disk, git_source, self.trials.interrupted)
        self.projects = Projects(self.disk, self.wheels, lent)
        addresses = parse_repositories(settings.repository_entries, f"{PREFIX}REPOSITORIES")
        self.mirrors = {
            package: Mirror(self.disk, package, address, self.trials.interrupted)
            for package, address in {**addresses, **(repositories or {})}.items()
        }
        self.sources = Commits(self.disk, self.mirrors)
        self.width = max(1, min(settings.parallel_trials, int(settings.memory_budget_gb / TRIAL_GB)))
        self.cores = threading.Semaphore(self.width)
        self.own_alone = False
        self._matching: dict[tuple[Release, str, Device, str], str | None] = {}

    @cached_property
    def gpus(self) -> Gpus:
        return Gpus()

    def check(self, device: Device = "cpu") -> None:
        """Raise InfrastructureError unless a script can be run safely and compiled."""
        if self.confined:
            choice.check_confinement(self.sandbox)
        choice.check_compiler(self.sandbox)
        if not self.own_alone:
            self.check_disk()
        if self.warm_seconds:
            self.trials.pool.parked = self.disk.parked
        for folder in self.own.environment.mounts.values() if self.own else []:
            choice.check_readable(self.sandbox, folder, "move it where all may enter, or don't run as root")
        self.offers.refresh(self.gpus.support if device == "cuda" else None)

    def check_disk(self) -> None:
        self.disk.create()
        remedy = "set COMPILE_TRIAGE_ENVIRONMENTS to a folder whose parents every user may enter"
        choice.check_readable(self.sandbox, self.disk.ready, remedy)

    def prepare_for(self, matrix: Matrix, *, continues: bool = True) -> None:
        """`continues`: the trials to come are compared with earlier ones, and must get the same models."""
        self.hub.begin(continues=continues)
        self.trials.interrupted.clear()
        self.own_alone = bool(self.own) and not matrix.versions
        self.check(matrix.device)
        if matrix.device == "cuda":
            self.gpus.keep_to(None)
        if not self.own_alone:
            self._provide_python(self.own.python if self.own else matrix.python)

    def investigate(
        self, job: Job, on_progress: Callable[[Progress], None], known: Sequence[Trial] = ()
    ) -> Findings:
        self.prepare_for(job.matrix, continues=bool(known))
        job = self._with_its_test(job)
        return self.signed(investigate(job, self, on_progress, self._on_one_gpu(job, known)))

    def _with_its_test(self, job: Job) -> Job:
        """An issue may name another project's test. It is then triaged as one that has no script."""
        try:
            return self.projects.completed(job)
        except UnusableInputError as error:
            if not (job.test and job.test.project.repository):
                raise
            log.warning("The test that the issue names is not run: %s", error)
            return job.model_copy(update={"test": None})

    def _on_one_gpu(self, job: Job, known: Sequence[Trial]) -> Sequence[Trial]:
        """Keep to the GPU model of the job's earlier trials. If it isn't here, they have to run again."""
        if job.matrix.device != "cuda":
            return known
        earlier = [trial.observation.gpu for trial in known if trial.observation.gpu]
        model = self.gpus.keep_to(earlier[-1] if earlier else None)
        return [trial for trial in known if trial.observation.gpu in (None, model)]

    def signed(self, findings: Findings) -> Findings:
        """With the interpreter that was given, if any."""
        return findings.model_copy(update={"interpreter": self.own.program}) if self.own else findings

    def follow_up(
        self, asked: FollowUp, job: Job, on_progress: Callable[[Progress], None], known: Sequence[Trial] = ()
    ) -> FollowUpResult:
        self.prepare_for(job.matrix)
        if self.mirrors:
            self.disk.create()
        known = self._on_one_gpu(job, [*asked.verdict.trials, *known])
        with TrialPool(self, on_progress, known) as pool:
            return follow_up(
                asked, self.projects.as_run_for(job, asked.verdict), pool, self.mirrors, self.budgets
            )

    def find_wheel(self, name: str, version: str | None, date: datetime | None, python: str) -> str | None:
        """None without the sandbox, and beside a local torch, which is tried with what it has."""
        return self.wheels.find(name, version, date, python) if self.confined and not self.own else None

    def interrupt(self) -> None:
        self.trials.interrupted.set()

    def close(self) -> None:
        """Park or end the warm processes. They end by themselves when this process does."""
        if self.warm_seconds and self.disk.root.is_dir():
            self.trials.pool.park_all(self.disk.parked, self.warm_seconds)
        self.trials.close()
        self.hub.close()
        self.projects.close()

    def releases(self, package: str) -> list[Release]:
        offered = [] if self.own_alone else self.offers.releases(package)
        own = self.own.releases.get(package) if self.own else None
        if not own:
            return offered
        return sorted(
            [own, *(r for r in offered if r.version != own.version)], key=lambda r: Version(r.version)
        )

    def nightlies(self) -> list[Release]:
        return [] if self.own_alone else self.offers.nightlies()

    def commits(self, package: str, release: Release) -> list[Release]:
        return self.sources.since(package, release)

    def pythons(self) -> list[str]:
        return [self.own.python] if self.own else self.interpreters.available()

    def source_of(self, package: str, version: str, file: str) -> str | None:
        return self.store.source_of(package, version, file)

    def has_weights_for(self, script: str) -> bool:
        return self.confined and self.hub.has_weights_for(script)

    def matching_releases(self, cell: Cell, packages: Sequence[str]) -> dict[str, str]:
        """The releases of torchvision or torchaudio that go with the cell's torch, where that is known."""
        found = {}
        for package in packages:
            try:
                if version := self._matching_release(cell, package):
                    found[package] = version
            except (InstallError, DownloadError, InfrastructureError) as error:
                log.warning("Can't tell which %s goes with %s: %s", package, cell, error)
        return found

    def observe(self, experiment: Experiment, on_work: Callable[[Activity], None]) -> TrialResult:
        cell = experiment.cell
        try:
            with (
                self._set_up(experiment, on_work) as (experiment, built),
                self.cores,
                turn(self.disk.locks, alone=bool(experiment.measure)),
                self._gpu_for(cell) as gpu,
            ):
                environment = self._with_models(built, experiment)
                on_work(Activity.RUNNING)
                result = self.trials.run(experiment, environment, gpu)
                ours = {"gpu": gpu.name if gpu else None, "is_restricted": self.sandbox.is_restricted}
                return replace(result, observation=result.observation.model_copy(update=ours))
        except UninstallableError as error:
            return Uninstallable(Observation(not_run="not-installed", problem=str(error)), 0)
        except UnsupportedPythonError as error:
            return TrialResult(Observation(not_run="unsupported-python", problem=str(error)), 0)
        except InstallError as error:
            return TrialResult(Observation(not_run="not-installed", problem=str(error)), 0)
        except LostFilesError as error:
            return TrialResult(Observation(not_run="models-lost", problem=str(error)), 0)

    @contextmanager
    def _set_up(
        self, experiment: Experiment, on_work: Callable[[Activity], None]
    ) -> Iterator[tuple[Experiment, Environment]]:
        """Yield the experiment's environment, with its project if it has one. Raises InstallError."""
        cell, test = experiment.cell, experiment.test
        environment = partial(
            self.environment,
            on_work=on_work,
            inductor=uses_inductor(experiment),
            any_python=experiment.any_python,
        )
        if test is None:
            with environment(cell) as built:
                yield experiment, built
            return
        is_own = self._release("torch", cell.packages["torch"]).own  # it is tried with what it has
        interpreter = None if is_own else self.interpreters.find(cell.python)
        with (
            self.projects.open(test, cell.python, interpreter, on_work) as project,
            environment(project.cell_for(cell)) as built,
        ):
            # A plain run imports the project once, which is quicker than compiling all of it.
            folders = [*project.wheel_folders, *([] if experiment.is_reproducer else [project.root])]
            for folder in [] if is_own else folders:
                compile_bytecode(self.sandbox, built, folder, cell.python)
            setup = project.setup(test, experiment.script, cell, built)
            setup["survey"] = experiment.survey and experiment.survey.model_dump()
            # A warm process has imported torch's own copies of the modules that the project hides.
            hides_others = any(not name.startswith(IMPORTED_ANEW) for name in setup["ahead"])
            shares_imports = experiment.shares_imports and not hides_others
            yield replace(experiment, setup=setup, shares_imports=shares_imports), project.added_to(built)

    @contextmanager
    def environment(
        self, cell: Cell, on_work: Callable[[Activity], None], *, inductor: bool, any_python: bool = False
    ) -> Iterator[Environment]:
        """Raises InstallError."""
        if pins := list(filter(is_pinned_wheel, cell.companions)):
            shared = cell.model_copy(
                update={"companions": [name for name in cell.companions if name not in pins]}
            )
            with self.environment(shared, on_work, inductor=inductor, any_python=any_python) as built:
                interpreter = self.interpreters.find(cell.python)
                assert interpreter
                with self.wheels.added_to(built, pins, cell.python, interpreter) as extended:
                    yield extended
            return
        released = {name: release_under(version) for name, version in cell.packages.items()}
        if released != cell.packages:
            installed = cell.model_copy(update={"packages": released})
            with (
                self.environment(installed, on_work, inductor=inductor, any_python=any_python) as built,
                self.sources.laid_over(built, cell) as laid,
            ):
                yield laid
            return
        releases = {name: self._release(name, version) for name, version in cell.packages.items()}
        for name, release in releases.items():
            if cell.python not in release.pythons and not (any_python and cell.python in release.wheels):
                raise UnsupportedPythonError(f"{name} {release.version} doesn't support Python {cell.python}")
        if self.own and releases["torch"].own:
            if not all(release.own for release in releases.values()):
                raise InstallError("the interpreter given has other releases of the libraries")
            yield self.own.environment
            return
        interpreter = self.interpreters.find(cell.python)
        assert interpreter
        with self.store.open(
            cell,
            interpreter,
            releases,
            on_work,
            inductor=inductor and self.confined,
            borrow_gpu=partial(self._gpu_for, cell),
        ) as built:
            yield built

    def _gpu_for(self, cell: Cell) -> AbstractContextManager[Gpu | None]:
        return self.gpus.borrow() if cell.device == "cuda" else nullcontext()

    def _with_models(self, environment: Environment, experiment: Experiment) -> Environment:
        if not (experiment.models and self.confined):
            return environment
        files = self.hub.mounts(experiment.script, weights=experiment.models == "real")
        return replace(environment, mounts=environment.mounts | files)

    def _matching_release(self, cell: Cell, package: str) -> str | None:
        """None if there is no such release. Only the resolver's answers are remembered, not its failures."""
        torch = self._release("torch", cell.packages["torch"])
        interpreter = None if torch.own else self.interpreters.find(cell.python)
        if not interpreter:
            raise InstallError(f"this torch can't be installed from an index for Python {cell.python}")
        key = torch, cell.python, cell.device, package
        if key not in self._matching:
            installer = self.store.installer
            try:
                self._matching[key] = installer.matching_release(cell, interpreter.executable, torch, package)
            except ResolutionError as error:
                log.warning("No %s goes with torch %s: %s", package, torch.version, error)
                self._matching[key] = None
        return self._matching[key]

    def _release(self, package: str, version: str) -> Release:
        releases = {release.version: release for release in self.releases(package)}
        found = releases.get(version) or next((n for n in self.nightlies() if n.version == version), None)
        if not found:
            raise InstallError(f"{package} {version} is no longer on the index")
        return found

    def _provide_python(self, python: str | None) -> None:
        if self.interpreters.find(python) if python else self.pythons():
            return
        python = python or USUAL_PYTHON
        if not self.interpreters.download(python):
            raise InfrastructureError(
                f"no Python {python} with its headers is here, and uv could not download one: "
                f"install python{python}-dev, or that version with pyenv"
            )
