"""The work of `scrub`: many investigations side by side on one runner, then their follow-ups."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass

from bot.cli.scrub_failures import failing_alone
from bot.cli.scrub_state import ScrubState
from bot.writing.backlog import BacklogEntry
from workers.environments.environment import harness_digest
from workers.environments.packages import requirements_of
from workers.execution.runner import Runner
from workers.follow_ups.duplicates import duplicates_among
from workers.follow_ups.steps import skip_reason, unanswered
from workers.schema.follow_up import Duplicate, DuplicateCandidate, FollowUp, FollowUpRequest, FollowUpResult
from workers.schema.triage import Findings, Job, Progress
from workers.schema.version import our_version
from workers.search.investigate import investigate
from workers.sweep.backlog import BacklogExecutor

AT_ONCE = 64  # investigations, of which each has some threads


@dataclass
class Scrub:
    runner: Runner
    state: ScrubState
    on_step: Callable[[str], None]
    on_done: Callable[[BacklogEntry], None]

    def investigate(self, entries: Sequence[BacklogEntry]) -> None:
        """Give each entry its findings, or its error. Only a full disk stops the others."""
        executor = BacklogExecutor(self.runner)
        by_job: dict[str, tuple[Job, list[BacklogEntry]]] = {}  # two issues may be the same job
        for entry in entries:
            assert entry.job
            with failing_alone(entry):
                by_job.setdefault(self._key(entry.job), (entry.job, []))[1].append(entry)
            if entry.error:
                self.on_done(entry)
        with ThreadPoolExecutor(AT_ONCE) as threads:
            try:
                waiting = {
                    threads.submit(self._findings, key, job, executor): alike
                    for key, (job, alike) in by_job.items()
                }
                for future in as_completed(waiting):
                    for entry in waiting[future]:
                        with failing_alone(entry):
                            entry.findings = future.result()
                        self.on_done(entry)
            except BaseException:
                self.runner.interrupt()
                threads.shutdown(cancel_futures=True)
                raise

    def follow_up(self, entry: BacklogEntry, requested: FollowUpRequest) -> None:
        """One issue at a time, as some steps have a budget of time."""
        job, findings = entry.job, entry.findings
        assert job and findings
        asked = FollowUp(wishes=requested, verdict=findings)
        entry.followed = self.state.remembered(
            (self._key(job), requested.model_dump_json(), [*self.runner.mirrors]),
            FollowUpResult,
            lambda: self.runner.follow_up(
                asked, job, lambda progress: self.on_step(f"{entry.name}: {progress.step}")
            ),
        )

    def _findings(self, key: str, job: Job, executor: BacklogExecutor) -> Findings:
        def on_progress(progress: Progress) -> None:
            self.on_step(progress.step)
            if progress.trial:
                self.state.add_trial(key, progress.trial)

        def make() -> Findings:
            return self.runner.signed(investigate(job, executor, on_progress, self.state.trials(key)))

        return self.state.remembered(key, Findings, make)

    def _key(self, job: Job) -> str:
        """A new release, or a new version of ours, makes an earlier scrub's verdict stale."""
        packages = ["torch", *requirements_of(job.snippet or "").libraries]
        offered = [
            [
                release.version
                for release in self.runner.releases(name)
                if release.own or name not in job.matrix.versions
            ]
            for name in packages
        ]
        limits = self.runner.trials.limits, self.runner.keeps_traces
        return repr((job.model_dump_json(), offered, limits, our_version(), harness_digest()))


def relatives_of(entry: BacklogEntry, entries: Sequence[BacklogEntry]) -> list[DuplicateCandidate]:
    """The older issues of the backlog that have the same bug."""
    older = sorted((each for each in entries if each.age < entry.age), key=lambda each: each.age)
    verdicts = ((each.name, each.findings) for each in older if each.findings)
    return duplicates_among(entry.findings, verdicts) if entry.findings else []


def follow_up_all(
    entries: Sequence[BacklogEntry],
    request_for: Callable[[BacklogEntry], FollowUpRequest],
    scrub: Scrub | None,
) -> None:
    """Duplicates within the backlog are named unasked, as that takes no trial."""
    for entry in entries:
        if not entry.findings:
            continue
        requested, relatives = request_for(entry), relatives_of(entry, entries)
        requested = requested.model_copy(update={"relatives": [*relatives, *requested.relatives]})
        if reason := skip_reason(entry.findings):
            entry.followed = unanswered(requested, entry.followed, reason)
        elif requested and scrub:
            with failing_alone(entry):
                scrub.follow_up(entry, requested)
        if relatives and not entry.followed.duplicates:
            named = [Duplicate(source=relative.source) for relative in relatives]
            entry.followed = entry.followed.model_copy(update={"duplicates": named})
