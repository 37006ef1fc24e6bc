"""Runs investigations on this machine: lists the releases, installs them and runs trials on them."""

import logging
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from datetime import datetime
from functools import cached_property, partial

from packaging.version import Version

from repro_templates.harness.request import IMPORTED_ANEW
from workers.environments.commits import Commits
from workers.environments.disk_cache import GB, CacheDir
from workers.environments.installer import (
    Installer,
    InstallError,
    ResolutionError,
    UninstallableError,
    UnsupportedPythonError,
)
from workers.environments.interpreters import Environment, LocalTorch, Pythons
from workers.environments.mirror import Mirror, parse_repositories
from workers.environments.packages import is_pinned_wheel
from workers.environments.projects import Projects
from workers.environments.provisioning import EnvironmentStore, compile_bytecode
from workers.environments.releases import AvailableReleases, Index, Release
from workers.environments.repositories import GitSource, Repositories
from workers.environments.wheels import PublicWheels
from workers.errors import DownloadError, InfrastructureError, UnusableInputError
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
from workers.sweep.shared_executor import Uninstallable

log = logging.getLogger(__name__)


# The memory that a small trial and its warm process use together.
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
        """`own` is a torch that is already installed here, as given with --interpreter.

        `confined=False` runs scripts with no sandbox, as --no-sandbox does.
        `repositories` maps packages to git URLs, and overrides the setting of that name.
        `parks` leaves the warm processes running after `close`, for the next command to reuse.
        `git_source` returns where to fetch a repository when a job names one of its tests.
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
        project_repositories = Repositories(self.disk, git_source, self.trials.interrupted)
        self.projects = Projects(self.disk, self.wheels, project_repositories)
        addresses = parse_repositories(settings.repository_entries, f"{PREFIX}REPOSITORIES")
        self.mirrors = {
            package: Mirror(self.disk, package, address, self.trials.interrupted)
            for package, address in {**addresses, **(repositories or {})}.items()
        }
        self._commits = Commits(self.disk, self.mirrors)
        self.width = max(1, min(settings.parallel_trials, int(settings.memory_budget_gb / TRIAL_GB)))
        self._trial_slots = threading.Semaphore(self.width)
        self.local_torch_only = False  # whether only the local torch is tried, so that nothing is installed
        self._matching: dict[tuple[Release, str, Device, str], str | None] = {}

    @cached_property
    def gpus(self) -> Gpus:
        return Gpus()

    def check(self, device: Device = "cpu") -> None:
        """Raise InfrastructureError unless the sandbox, g++ and the cache folder work.

        This also forgets the listed releases, picks builds for `device` from now on, and lets trials adopt
        parked warm processes.
        """
        if self.confined:
            choice.check_confinement(self.sandbox)
        choice.check_compiler(self.sandbox)
        if not self.local_torch_only:
            self.check_disk()
        if self.warm_seconds:
            self.trials.pool.parked = self.disk.parked
        if self.own:
            remedy = "move it where all may enter, or don't run as root"
            for folder in self.own.environment.mounts.values():
                choice.check_readable(self.sandbox, folder, remedy)
        self.offers.refresh(self.gpus.support if device == "cuda" else None)

    def check_disk(self) -> None:
        self.disk.create()
        remedy = "set COMPILE_TRIAGE_ENVIRONMENTS to a folder whose parents every user may enter"
        choice.check_readable(self.sandbox, self.disk.ready, remedy)

    def prepare_for(self, matrix: Matrix, *, continues: bool = True) -> None:
        """Get ready for a job: check the machine, and make sure that its Python is installed.

        With `continues`, each script gets the model files that it had before, so its trials stay comparable.
        """
        self.hub.begin(continues=continues)
        self.trials.interrupted.clear()
        self.local_torch_only = bool(self.own) and not matrix.versions
        self.check(matrix.device)
        if matrix.device == "cuda":
            self.gpus.select_model(None)
        if not self.local_torch_only:
            self._ensure_python(self.own.python if self.own else matrix.python)

    def investigate(
        self, job: Job, on_progress: Callable[[Progress], None], known: Sequence[Trial] = ()
    ) -> Findings:
        self.prepare_for(job.matrix, continues=bool(known))
        job = self._with_test_loaded(job)
        return self.signed(investigate(job, self, on_progress, self._pin_gpu_model(job, known)))

    def _with_test_loaded(self, job: Job) -> Job:
        """Read the job's test from its project. An unusable one is dropped if it is in a repository."""
        try:
            return self.projects.completed(job)
        except UnusableInputError as error:
            if not (job.test and job.test.project.repository):
                raise
            log.warning("The test that the issue names is not run: %s", error)
            return job.model_copy(update={"test": None})

    def _pin_gpu_model(self, job: Job, known: Sequence[Trial]) -> Sequence[Trial]:
        """Select the GPU model that the earlier trials used, and return those trials that can be reused.

        If this machine lacks that model, the trials that ran on it are left out, and so run again.
        """
        if job.matrix.device != "cuda":
            return known
        earlier = [trial.observation.gpu for trial in known if trial.observation.gpu]
        model = self.gpus.select_model(earlier[-1] if earlier else None)
        return [trial for trial in known if trial.observation.gpu in (None, model)]

    def signed(self, findings: Findings) -> Findings:
        """Return the findings with the name of the local torch's interpreter, if one was given."""
        return findings.model_copy(update={"interpreter": self.own.program}) if self.own else findings

    def follow_up(
        self, asked: FollowUp, job: Job, on_progress: Callable[[Progress], None], known: Sequence[Trial] = ()
    ) -> FollowUpResult:
        self.prepare_for(job.matrix)
        if self.mirrors:
            self.disk.create()
        known = self._pin_gpu_model(job, [*asked.verdict.trials, *known])
        with TrialPool(self, on_progress, known) as pool:
            return follow_up(
                asked, self.projects.with_test_of(job, asked.verdict), pool, self.mirrors, self.budgets
            )

    def find_wheel(self, name: str, version: str | None, date: datetime | None, python: str) -> str | None:
        """Return `name==version` from the public index, or None with a local torch or no sandbox."""
        return self.wheels.find(name, version, date, python) if self.confined and not self.own else None

    def interrupt(self) -> None:
        self.trials.interrupted.set()

    def close(self) -> None:
        """Stop the warm processes or park them for the next command, and release the cached files."""
        if self.warm_seconds and self.disk.root.is_dir():
            self.trials.pool.park_all(self.disk.parked, self.warm_seconds)
        self.trials.close()
        self.hub.close()
        self.projects.close()

    def releases(self, package: str) -> list[Release]:
        """Return the package's releases, oldest first: the index's, and the one beside the local torch."""
        offered = [] if self.local_torch_only else self.offers.releases(package)
        own = self.own.releases.get(package) if self.own else None
        if not own:
            return offered
        others = [release for release in offered if release.version != own.version]
        return sorted([own, *others], key=lambda release: Version(release.version))

    def nightlies(self) -> list[Release]:
        return [] if self.local_torch_only else self.offers.nightlies()

    def commits(self, package: str, release: Release) -> list[Release]:
        return self._commits.since(package, release)

    def pythons(self) -> list[str]:
        return [self.own.python] if self.own else self.interpreters.available()

    def source_of(self, package: str, version: str, file: str) -> str | None:
        return self.store.source_of(package, version, file)

    def has_weights_for(self, script: str) -> bool:
        return self.confined and self.hub.has_weights_for(script)

    def matching_releases(self, cell: Cell, packages: Sequence[str]) -> dict[str, str]:
        """Return the torchvision or torchaudio release that fits the cell's torch, where one is found."""
        found = {}
        for package in packages:
            try:
                if version := self._matching_release(cell, package):
                    found[package] = version
            except (InstallError, DownloadError, InfrastructureError) as error:
                log.warning("Can't tell which %s goes with %s: %s", package, cell, error)
        return found

    def observe(self, experiment: Experiment, on_work: Callable[[Activity], None]) -> TrialResult:
        """Install the experiment's environment and run it. A failed install is returned as `not_run`."""
        cell = experiment.cell
        try:
            with (
                self._set_up(experiment, on_work) as (experiment, built),
                self._trial_slots,
                self.disk.machine_lock(exclusive=bool(experiment.measure)),
                self._gpu_for(cell) as gpu,
            ):
                environment = self._with_models(built, experiment)
                on_work(Activity.RUNNING)
                result = self.trials.run(experiment, environment, gpu)
                machine = {"gpu": gpu.name if gpu else None, "is_restricted": self.sandbox.is_restricted}
                return replace(result, observation=result.observation.model_copy(update=machine))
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
        """Yield the experiment and its environment, with the test's project if any. Raises InstallError."""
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
        # Nothing is installed beside a local torch.
        is_own = self._release("torch", cell.packages["torch"]).own
        interpreter = None if is_own else self.interpreters.find(cell.python)
        with (
            self.projects.open(test, cell.python, interpreter, on_work) as project,
            environment(project.cell_for(cell)) as built,
        ):
            if not is_own:
                for folder in project.wheel_folders:
                    compile_bytecode(self.sandbox, built, folder, cell.python)
                # A reproducer imports the project only once, which is quicker than byte-compiling all of it.
                if not experiment.is_reproducer:
                    compile_bytecode(self.sandbox, built, project.root, cell.python)
            setup = project.setup(test, experiment.script, cell, built)
            setup["survey"] = experiment.survey and experiment.survey.model_dump()
            # If the project overrides a dependency of torch, a warm process has imported the wrong copy.
            overrides_modules = any(not name.startswith(IMPORTED_ANEW) for name in setup["ahead"])
            shares_imports = experiment.shares_imports and not overrides_modules
            yield replace(experiment, setup=setup, shares_imports=shares_imports), project.added_to(built)

    @contextmanager
    def environment(
        self, cell: Cell, on_work: Callable[[Activity], None], *, inductor: bool, any_python: bool = False
    ) -> Iterator[Environment]:
        """Yield the cell's environment: its releases, then any commits and pinned wheels on top of them.

        `inductor` also primes Inductor's caches. Raises InstallError.
        """
        pins = [name for name in cell.companions if is_pinned_wheel(name)]
        companions = [name for name in cell.companions if name not in pins]
        released = {name: release_under(version) for name, version in cell.packages.items()}
        base = cell.model_copy(update={"packages": released, "companions": companions})
        with ExitStack() as stack:
            built = stack.enter_context(self._base_environment(base, on_work, inductor, any_python))
            if released != cell.packages:
                built = stack.enter_context(self._commits.laid_over(built, cell))
            if pins:
                interpreter = self.interpreters.find(cell.python)
                assert interpreter
                built = stack.enter_context(self.wheels.added_to(built, pins, cell.python, interpreter))
            yield built

    def _base_environment(
        self, cell: Cell, on_work: Callable[[Activity], None], inductor: bool, any_python: bool
    ) -> AbstractContextManager[Environment]:
        """Open the environment of a cell that names only releases of allow-listed packages."""
        releases = {name: self._release(name, version) for name, version in cell.packages.items()}
        for name, release in releases.items():
            if cell.python not in release.pythons and not (any_python and cell.python in release.wheels):
                raise UnsupportedPythonError(f"{name} {release.version} doesn't support Python {cell.python}")
        if self.own and releases["torch"].own:
            if not all(release.own for release in releases.values()):
                raise InstallError("the interpreter given has other releases of the libraries")
            return nullcontext(self.own.environment)
        interpreter = self.interpreters.find(cell.python)
        assert interpreter
        borrow_gpu = partial(self._gpu_for, cell)
        return self.store.open(
            cell, interpreter, releases, on_work, inductor=inductor and self.confined, borrow_gpu=borrow_gpu
        )

    def _gpu_for(self, cell: Cell) -> AbstractContextManager[Gpu | None]:
        return self.gpus.borrow() if cell.device == "cuda" else nullcontext()

    def _with_models(self, environment: Environment, experiment: Experiment) -> Environment:
        if not (experiment.models and self.confined):
            return environment
        files = self.hub.mounts(experiment.script, weights=experiment.models == "real")
        return replace(environment, mounts=environment.mounts | files)

    def _matching_release(self, cell: Cell, package: str) -> str | None:
        """Return the release that fits the cell's torch, or None. Answers are cached, but outages are not."""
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

    def _ensure_python(self, python: str | None) -> None:
        if self.interpreters.find(python) if python else self.pythons():
            return
        python = python or USUAL_PYTHON
        if not self.interpreters.download(python):
            raise InfrastructureError(
                f"no Python {python} with its headers is here, and uv could not download one: "
                f"install python{python}-dev, or that version with pyenv"
            )
