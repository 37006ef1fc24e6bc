"""The tables. A change here needs a migration in migrations/versions.

The tables of the operator's own affairs. A change here needs a migration in migrations/versions.

The tables of `/triage check`. A change here needs a migration in migrations/versions.
"""

from datetime import datetime
from typing import Any, Literal

from sqlalchemy import (
    BigInteger,
    ColumnElement,
    ForeignKey,
    Index,
    MetaData,
    String,
    Text,
    UniqueConstraint,
    delete,
    false,
    func,
    select,
    true,
    update,
)
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column, relationship

from bot.store.columns import StorableJSON, StorableText, TruncatedText, UtcDateTime, now
from bot.writing.comment_context import ClosingState, TextState
from workers.schema.triage import Device, Status

DeliveryState = Literal["pending", "done", "ignored", "failed"]
# Where an issue's comment and labels stand. `quiet`: nothing has been owed yet.
# `held`: they wait for the configuration to be fixed.
IssueState = Literal["quiet", "publishing", "published", "shadow", "held", "locked", "gone", "failed"]
JobState = Literal["queued", "running", "done", "failed", "cancelled"]
# `adding` and `removing` are noted before the request, whose answer may never come.
LabelState = Literal["adding", "ours", "removing", "refused"]
CheckState = Literal["idle", "queued", "running", "done", "failed"]
# The last two are notices to the operator, about a version and no issue.
ChangeKind = Literal["fixed", "back", "withdrawn", "regression", "broken", "uninstallable"]
FilingState = Literal["pending", "filed", "failed"]

NAMELESS = "~"  # no name on GitHub has it
OptionalJSON = StorableJSON(none_as_null=True)
# SQLite would give an erased row's id to the next, and a late report would land on that one.
FRESH_IDS = {"sqlite_autoincrement": True}


class Row(DeclarativeBase):
    # SQLite can alter a constraint only by its name.
    metadata = MetaData(
        naming_convention={
            "pk": "pk_%(table_name)s",
            "fk": "fk_%(table_name)s_%(column_0_name)s",
            "uq": "uq_%(table_name)s_%(column_0_N_name)s",
            "ix": "ix_%(table_name)s_%(column_0_N_name)s",
        }
    )


class Numbered(Row):
    __abstract__ = True

    id: Mapped[int] = mapped_column(primary_key=True)
    created_at: Mapped[datetime] = mapped_column(UtcDateTime, default=now)


class Work(Numbered):
    """A row that asks for something to be done."""

    __abstract__ = True

    # When `recover` should step in: the end of a lease or of a wait. None when nothing is owed.
    due_at: Mapped[datetime | None] = mapped_column(UtcDateTime, index=True)
    # Rises each time the work is taken, so that a late writer finds its number gone.
    attempt: Mapped[int] = mapped_column(default=0)
    failures: Mapped[int] = mapped_column(default=0)
    note: Mapped[str | None] = mapped_column(TruncatedText)  # why it was ignored, put off or given up


class ControlWork(Work):
    """Work for a control task. Its `failures` are GitHub's refusals."""

    __abstract__ = True

    unfinished: Mapped[int] = mapped_column(default=0)  # attempts in a row that began and never ended


class DeliveryRow(ControlWork):
    __tablename__ = "deliveries"
    __table_args__ = (Index(None, "created_at"), FRESH_IDS)

    guid: Mapped[str] = mapped_column(String(100), unique=True)
    event: Mapped[str] = mapped_column(String(100))
    payload: Mapped[bytes] = mapped_column(deferred=True)  # emptied once it has been read
    state: Mapped[DeliveryState] = mapped_column(String(20), default="pending", index=True)
    issue_id: Mapped[int | None] = mapped_column(ForeignKey("issues.id", ondelete="SET NULL"), index=True)
    # GitHub's id of the issue whose text it changes. That issue's page is closed until it has been read.
    edits_issue: Mapped[int | None] = mapped_column(BigInteger)


class RepositoryRow(Numbered):
    __tablename__ = "repositories"

    # None where an earlier release made the row, until GitHub is asked.
    github_id: Mapped[int | None] = mapped_column(BigInteger, index=True, unique=True)
    key: Mapped[str] = mapped_column(String(200), unique=True)  # the name in lower case
    name: Mapped[str] = mapped_column(String(200))
    installation_id: Mapped[int] = mapped_column(BigInteger)
    private: Mapped[bool]
    confirmed_at: Mapped[datetime | None] = mapped_column(
        UtcDateTime
    )  # when GitHub said: public, with the App
    hidden_at: Mapped[datetime | None] = mapped_column(UtcDateTime)  # when an event last said otherwise
    missing_since: Mapped[datetime | None] = mapped_column(UtcDateTime)  # deleted, or out of the App's reach
    config: Mapped[Any | None] = mapped_column(OptionalJSON)  # the last good file; None if there is none
    config_mistake: Mapped[str | None] = mapped_column(TruncatedText)
    config_missing_since: Mapped[datetime | None] = mapped_column(UtcDateTime)

    @property
    def is_nameless(self) -> bool:
        return NAMELESS in self.key

    @property
    def last_name(self) -> str:
        return self.name.partition(NAMELESS)[0]


class FormerNameRow(Row):
    __tablename__ = "former_names"

    key: Mapped[str] = mapped_column(String(200), primary_key=True)  # the name in lower case
    repository_id: Mapped[int] = mapped_column(ForeignKey("repositories.id", ondelete="CASCADE"))


class IssueRow(ControlWork):
    """An issue that an event showed us. Its work is to bring its comment and labels up to date."""

    __tablename__ = "issues"
    __table_args__ = (
        UniqueConstraint("repository_id", "number"),
        # Every page asks which issues are withheld. Without this, SQLite reads past each one's body.
        Index("ix_issues_withheld", "shadowed", "state", "missing_since", "github_id"),
        FRESH_IDS,
    )

    repository_id: Mapped[int] = mapped_column(ForeignKey("repositories.id"))
    repository: Mapped[RepositoryRow] = relationship(lazy="selectin")
    number: Mapped[int]

    # As the newest event showed it.
    github_id: Mapped[int | None] = mapped_column(BigInteger, index=True)
    title: Mapped[str] = mapped_column(StorableText)
    body: Mapped[str] = mapped_column(StorableText)
    author: Mapped[str | None] = mapped_column(String(100))
    is_open: Mapped[bool]
    has_comments: Mapped[bool]
    opened_at: Mapped[datetime] = mapped_column(UtcDateTime)
    updated_at: Mapped[datetime] = mapped_column(UtcDateTime)

    # Of people's comments when they were last read, by id. None where an earlier release read them.
    comment_digests: Mapped[dict[str, str] | None] = mapped_column(OptionalJSON, default=dict)
    reread_at: Mapped[datetime | None] = mapped_column(
        UtcDateTime, default=now, index=True
    )  # None goes first
    missing_since: Mapped[datetime | None] = mapped_column(UtcDateTime, index=True)  # GitHub doesn't show it
    moved_to: Mapped[str | None] = mapped_column(Text)  # owner/repo#123, after a transfer

    revision: Mapped[int] = mapped_column(default=0)  # rises with each event, which must build on the last
    watched: Mapped[bool] = mapped_column(default=False)  # we saw it opened, or were asked to triage it
    taken_up_at: Mapped[datetime | None] = mapped_column(UtcDateTime, index=True)  # when it got its first job
    # Whether to triage it is decided once the configuration is fixed.
    deferred: Mapped[bool] = mapped_column(default=False, server_default=false())
    # A command or a backfill asked for a comment on it as it is.
    wanted_while_closed: Mapped[bool] = mapped_column(default=False, server_default=false())
    # Its verdict was made in shadow mode, and stays private when that ends.
    shadowed: Mapped[bool] = mapped_column(default=False, server_default=false())
    # The journal has yet to be told of its shadow verdict.
    owes_journal: Mapped[bool] = mapped_column(default=False, server_default=false(), index=True)
    muted: Mapped[bool] = mapped_column(default=False)
    retracted: Mapped[bool] = mapped_column(default=False)

    state: Mapped[IssueState] = mapped_column(String(20), default="quiet", index=True)
    requests: Mapped[int] = mapped_column(default=0)  # to publish; one that comes mid-task calls for another
    comment_id: Mapped[int | None] = mapped_column(BigInteger)
    commented_at: Mapped[datetime | None] = mapped_column(UtcDateTime, index=True)  # the first time
    quotes_removed_text: Mapped[bool] = mapped_column(
        default=False, server_default=false()
    )  # our comment may
    closing: Mapped[ClosingState | None] = mapped_column(String(20))
    closes_at: Mapped[datetime | None] = mapped_column(UtcDateTime)  # as announced
    announcement_id: Mapped[int | None] = mapped_column(BigInteger)  # the comment that `closes_at` is for
    # The digests of the issue's text and of people's comments, when its verdict was made.
    verdict_digests: Mapped[dict[str, str] | None] = mapped_column(OptionalJSON)

    @property
    def source(self) -> str:
        return f"{self.repository.name}#{self.number}"


def _of_issue(*, primary_key: bool = False, index: bool = False) -> Mapped[int]:
    return mapped_column(ForeignKey("issues.id", ondelete="CASCADE"), primary_key=primary_key, index=index)


class CommandRow(Numbered):
    """Each command or typo of a comment, once, so that an edit runs only what is new."""

    __tablename__ = "commands"
    __table_args__ = (UniqueConstraint("issue_id", "comment_id", "digest"),)

    issue_id: Mapped[int] = _of_issue()
    comment_id: Mapped[int] = mapped_column(BigInteger)
    digest: Mapped[str] = mapped_column(String(64))
    written_at: Mapped[datetime] = mapped_column(UtcDateTime)
    author: Mapped[str] = mapped_column(String(100))
    by_maintainer: Mapped[bool]
    command: Mapped[Any | None] = mapped_column(OptionalJSON)  # None for a typo or a refusal


class NoticeRow(Numbered):
    """A reaction or a reply that an issue is owed, apart from the verdict."""

    __tablename__ = "notices"
    __table_args__ = (UniqueConstraint("issue_id", "key"),)

    issue_id: Mapped[int] = _of_issue()
    key: Mapped[str] = mapped_column(String(200))  # in a reply's marker
    addressee: Mapped[str | None] = mapped_column(String(100), index=True)
    reacts_to: Mapped[int | None] = mapped_column(BigInteger)  # a comment's id; None for a reply
    content: Mapped[str] = mapped_column(StorableText)
    owed: Mapped[bool] = mapped_column(default=True)


class LabelRow(Row):
    __tablename__ = "labels"

    issue_id: Mapped[int] = _of_issue(primary_key=True)
    key: Mapped[str] = mapped_column(Text, primary_key=True)  # the name in lower case
    state: Mapped[LabelState] = mapped_column(String(20))


class JobRow(Work):
    __tablename__ = "jobs"
    __table_args__ = (Index(None, "has_logs", "finished_at"), FRESH_IDS)

    issue_id: Mapped[int] = _of_issue(index=True)
    delivery: Mapped[str | None] = mapped_column(String(100))  # its guid, for the logs
    requester: Mapped[str] = mapped_column(String(100), index=True)
    priority: Mapped[int]  # the lowest goes first
    report: Mapped[Any] = mapped_column(StorableJSON)
    job: Mapped[Any | None] = mapped_column(OptionalJSON)  # None when there was nothing to run
    device: Mapped[Device | None] = mapped_column(String(20))  # the one asked for

    # A follow-up is a job too. Its `findings` are a Sequel, and it has no `status`.
    follows: Mapped[int | None]  # the job whose verdict it adds to
    wishes: Mapped[Any | None] = mapped_column(OptionalJSON)
    heard: Mapped[int | None]  # the id of the issue's last command when it was queued

    state: Mapped[JobState] = mapped_column(String(20), default="queued", index=True)
    held_until: Mapped[datetime] = mapped_column(UtcDateTime, default=now)  # no claim before this
    started_at: Mapped[datetime | None] = mapped_column(UtcDateTime, index=True)  # the first claim
    claim_key: Mapped[str | None] = mapped_column(String(100))
    token: Mapped[str | None] = mapped_column(String(100))  # the name of the one that claimed it
    runner: Mapped[str | None] = mapped_column(TruncatedText)
    ran_on: Mapped[Device | None] = mapped_column(String(20))
    step: Mapped[str | None] = mapped_column(TruncatedText)

    finished_at: Mapped[datetime | None] = mapped_column(UtcDateTime)
    findings: Mapped[Any | None] = mapped_column(OptionalJSON)
    status: Mapped[Status | None] = mapped_column(String(30))  # the findings'
    unusable: Mapped[bool] = mapped_column(default=False)  # it failed for what was asked, as `note` says
    retracted: Mapped[bool] = mapped_column(default=False)
    has_logs: Mapped[bool] = mapped_column(default=True)
    text_state: Mapped[TextState] = mapped_column(String(20), default="current", server_default="current")

    @property
    def is_active(self) -> bool:
        return self.state in ("queued", "running")

    def __str__(self) -> str:
        return f"delivery {self.delivery}, job {self.id}"


class TrialRow(Row):
    """A trial as it was reported. Attempt 0 holds those handed down from the job before."""

    __tablename__ = "trials"

    job_id: Mapped[int] = mapped_column(ForeignKey("jobs.id", ondelete="CASCADE"), primary_key=True)
    attempt: Mapped[int] = mapped_column(primary_key=True)
    position: Mapped[int] = mapped_column(primary_key=True)
    trial: Mapped[Any] = mapped_column(StorableJSON)


class SummaryRow(Row):
    """What the pages list, search and count of an issue that has had a job. It follows from other tables."""

    __tablename__ = "summaries"
    # The pages count and search within these, and never read the rows themselves.
    __table_args__ = (
        Index(
            "ix_summaries_search",
            *("opened_at", "issue_id", "repository_id", "status", "is_open", "kind", "layer", "package"),
            *("is_regression", "is_fixed"),
        ),
        Index("ix_summaries_status", "was_retracted", "status", "repository_id", "issue_id"),
    )

    issue_id: Mapped[int] = _of_issue(primary_key=True)
    repository_id: Mapped[int]
    opened_at: Mapped[datetime] = mapped_column(UtcDateTime)
    is_open: Mapped[bool]
    status: Mapped[str] = mapped_column(String(30))  # the verdict's, or else `retracted` or `pending`
    was_retracted: Mapped[bool]  # any of its verdicts
    kind: Mapped[str | None] = mapped_column(String(20))
    layer: Mapped[str | None] = mapped_column(String(20))
    package: Mapped[str | None] = mapped_column(TruncatedText)
    last_good: Mapped[str | None] = mapped_column(TruncatedText)
    first_bad: Mapped[str | None] = mapped_column(TruncatedText)
    fixed_in: Mapped[str | None] = mapped_column(TruncatedText)
    is_fixed: Mapped[bool]  # a later release passes, of this package or another
    has_workaround: Mapped[bool]
    is_regression: Mapped[bool] = mapped_column(server_default=false())  # it broke, or came back
    is_fixed_ahead: Mapped[bool] = mapped_column(server_default=false())  # in a nightly, or on a main branch
    passes_on_newest: Mapped[bool] = mapped_column(server_default=false())
    history: Mapped[Any | None] = mapped_column(OptionalJSON)  # each version at which the outcome changed
    words: Mapped[str] = mapped_column(Text)  # what summaries.py searches
    results: Mapped[Any] = mapped_column(StorableJSON)  # by package and release


class BoundaryRow(Row):
    """A release in which an issue's bug appeared or went. It is a part of the issue's summary."""

    __tablename__ = "boundaries"

    package: Mapped[str] = mapped_column(String(100), primary_key=True)
    version: Mapped[str] = mapped_column(String(100), primary_key=True)
    passes: Mapped[bool] = mapped_column(primary_key=True)
    is_regression: Mapped[bool] = mapped_column(primary_key=True)
    repository_id: Mapped[int] = mapped_column(primary_key=True)
    issue_id: Mapped[int] = mapped_column(
        ForeignKey("summaries.issue_id", ondelete="CASCADE"), primary_key=True, index=True
    )
    # False where the boundary is a range of releases that ends with `version`.
    sharp: Mapped[bool] = mapped_column(server_default=true())


class SweepRow(Numbered):
    """One sweep. It began at `created_at`. What it found is in `changes` once it has finished."""

    __tablename__ = "sweeps"

    # True or NULL, so that the database allows one at a time.
    running: Mapped[bool | None] = mapped_column(unique=True, default=True)
    nightly: Mapped[bool]  # begun by the clock, and not by the command
    matrix: Mapped[Any] = mapped_column(StorableJSON)  # of whoever began it
    deadline: Mapped[datetime] = mapped_column(UtcDateTime)
    finished_at: Mapped[datetime | None] = mapped_column(UtcDateTime)
    repros: Mapped[int] = mapped_column(default=0)  # the checks that it set out to make
    checked: Mapped[int] = mapped_column(default=0)  # so far; the rest go first next time
    trials: Mapped[int] = mapped_column(default=0)
    versions: Mapped[list[str]] = mapped_column(
        StorableJSON, default=list
    )  # the new ones tried: "torch 2.6.0"


class CheckRow(Work):
    """What each sweep queues anew: an issue's repro, a repository's watched tests, or a probe of our own."""

    __tablename__ = "checks"
    __table_args__ = (FRESH_IDS,)

    issue_id: Mapped[int | None] = mapped_column(ForeignKey("issues.id", ondelete="CASCADE"), unique=True)
    repository_id: Mapped[int | None] = mapped_column(ForeignKey("repositories.id"), index=True, unique=True)
    probe: Mapped[str | None] = mapped_column(String(200), unique=True)
    job_id: Mapped[int | None]  # whose findings are being brought up to date
    device: Mapped[Device] = mapped_column(String(20))
    environment: Mapped[str] = mapped_column(StorableText)  # those that share it are handed out together
    checked_at: Mapped[datetime | None] = mapped_column(UtcDateTime)

    state: Mapped[CheckState] = mapped_column(String(20), default="idle", index=True)
    claim_key: Mapped[str | None] = mapped_column(String(100))
    token: Mapped[str | None] = mapped_column(String(100))
    watch: Mapped[Any | None] = mapped_column(OptionalJSON, deferred=True)  # a WatchState
    trials: Mapped[Any] = mapped_column(
        StorableJSON, default=dict, deferred=True
    )  # of a check that hasn't ended
    result: Mapped[Any | None] = mapped_column(OptionalJSON, deferred=True)  # kept until the sweep ends

    def __str__(self) -> str:
        return f"check {self.id}"


class ChangeRow(Numbered):
    """One thing that a sweep found. A regression gets its `issue_id` when it has been filed."""

    __tablename__ = "changes"

    sweep_id: Mapped[int] = mapped_column(ForeignKey("sweeps.id", ondelete="CASCADE"), index=True)
    kind: Mapped[ChangeKind] = mapped_column(String(20))
    issue_id: Mapped[int | None] = mapped_column(ForeignKey("issues.id", ondelete="CASCADE"), index=True)
    package: Mapped[str] = mapped_column(String(100))
    version: Mapped[str] = mapped_column(String(100))
    # Plain text that stands alone: "fixed in 2.6.0". It never quotes another issue, or a runner's paths.
    summary: Mapped[str] = mapped_column(TruncatedText)


class RegressionRow(ControlWork):
    """One cause for which watched tests began to fail. Its work is to file the issue."""

    __tablename__ = "regressions"
    __table_args__ = (FRESH_IDS,)

    change_id: Mapped[int | None] = mapped_column(ForeignKey("changes.id", ondelete="SET NULL"))
    repository: Mapped[str] = mapped_column(String(200))  # where it is filed
    repository_id: Mapped[int | None] = mapped_column(ForeignKey("repositories.id"))  # None for the probes'
    state: Mapped[FilingState] = mapped_column(String(20), default="pending", index=True)
    regression: Mapped[Any] = mapped_column(StorableJSON)


class TokenRow(Row):
    __tablename__ = "tokens"

    name: Mapped[str] = mapped_column(String(100), primary_key=True)
    digest: Mapped[str] = mapped_column(String(64), unique=True)
    created_at: Mapped[datetime] = mapped_column(UtcDateTime, default=now)


class RunnerRow(Row):
    __tablename__ = "runners"

    token: Mapped[str] = mapped_column(String(100), primary_key=True)
    name: Mapped[str] = mapped_column(String(200), primary_key=True)
    device: Mapped[Device] = mapped_column(String(20))
    beat_at: Mapped[datetime] = mapped_column(UtcDateTime)


class MarkRow(Row):
    """A named time: when a chore last ran, when posting was paused, when a rate limit ends."""

    __tablename__ = "marks"

    name: Mapped[str] = mapped_column(String(100), primary_key=True)
    at: Mapped[datetime] = mapped_column(UtcDateTime)


class WriteRow(Numbered):
    """One write to GitHub within the last hour."""

    __tablename__ = "writes"

    installation_id: Mapped[int] = mapped_column(BigInteger, index=True)


# `held`: only a retraction is left to do, and it waits for the end of a pause.
OrphanState = Literal["idle", "owed", "held", "failed"]


class SignInRow(Row):
    """A browser that has given the operator's token, until it signs out."""

    __tablename__ = "sign_ins"

    digest: Mapped[str] = mapped_column(String(64), primary_key=True)  # of the key in its cookie
    ends_at: Mapped[datetime] = mapped_column(UtcDateTime)


class RefusedRunnerRow(Row):
    """A runner that gets no work, as its version is not the bot's."""

    __tablename__ = "refused_runners"

    token: Mapped[str] = mapped_column(String(100), primary_key=True)
    name: Mapped[str] = mapped_column(String(200), primary_key=True)
    version: Mapped[str | None] = mapped_column(TruncatedText)  # None if it is too old to name one
    device: Mapped[Device] = mapped_column(String(20), server_default="cpu")
    shown_until: Mapped[datetime] = mapped_column(UtcDateTime)


class SuspendedTokenRow(Row):
    """A restored token that may have been revoked since its backup. It is refused until it is confirmed."""

    __tablename__ = "suspended_tokens"

    name: Mapped[str] = mapped_column(ForeignKey("tokens.name", ondelete="CASCADE"), primary_key=True)


class ErasedIssueRow(Row):
    """An issue that the operator has erased, and whose events must not bring it back."""

    __tablename__ = "erased_issues"

    github_id: Mapped[int] = mapped_column(BigInteger, primary_key=True, autoincrement=False)


class OrphanRow(ControlWork):
    """An issue on which our comments have outlived its record, as it was erased or transferred.

    Its work is to withdraw what they quote once that is removed, and to carry out a retraction.
    """

    __tablename__ = "orphans"
    __table_args__ = (UniqueConstraint("repository_id", "number"), FRESH_IDS)

    repository_id: Mapped[int] = mapped_column(ForeignKey("repositories.id", ondelete="CASCADE"))
    repository: Mapped[RepositoryRow] = relationship(lazy="selectin")
    number: Mapped[int]
    github_id: Mapped[int | None] = mapped_column(BigInteger)
    quotes: Mapped[Any] = mapped_column(StorableJSON)  # a `Quotes`, which holds digests and no text
    state: Mapped[OrphanState] = mapped_column(String(20), default="idle")
    requests: Mapped[int] = mapped_column(default=0)  # one that comes mid-task calls for another
    reread_at: Mapped[datetime] = mapped_column(UtcDateTime, default=now)

    @property
    def source(self) -> str:
        return f"{self.repository.name}#{self.number}"


class ShadowHoldRow(Row):
    """An issue whose shadow verdict a restore has lost. The verdict that replaces it is private too."""

    __tablename__ = "shadow_holds"

    github_id: Mapped[int] = mapped_column(BigInteger, primary_key=True, autoincrement=False)
    until: Mapped[datetime] = mapped_column(UtcDateTime)  # a run that is asked for after this is public


class JournalRow(Row):
    """A file that some backup's restore will read, and that must so hear of each revoke and erase."""

    __tablename__ = "journals"

    path: Mapped[str] = mapped_column(Text, primary_key=True)


class PullRequestRow(ControlWork):
    """A pull request that a maintainer wants checked. Its work is to bring our comment up to date."""

    __tablename__ = "pull_requests"
    __table_args__ = (UniqueConstraint("repository_id", "number"), FRESH_IDS)

    repository_id: Mapped[int] = mapped_column(ForeignKey("repositories.id", ondelete="CASCADE"))
    repository: Mapped[RepositoryRow] = relationship(lazy="selectin")
    number: Mapped[int]
    asked_in: Mapped[int] = mapped_column(BigInteger)  # the comment with the last command; 0 before the first
    is_cancelled: Mapped[bool] = mapped_column(default=False)
    requests: Mapped[int] = mapped_column(default=0)  # to publish; one that comes mid-task calls for another
    comment_id: Mapped[int | None] = mapped_column(BigInteger)

    @property
    def source(self) -> str:
        return f"{self.repository.name}#{self.number}"


class PullNoticeRow(Numbered):
    """A reaction or a reply that a pull request is owed. It never quotes the comment that it answers."""

    __tablename__ = "pull_notices"
    __table_args__ = (UniqueConstraint("pull_request_id", "key"),)

    pull_request_id: Mapped[int] = mapped_column(ForeignKey("pull_requests.id", ondelete="CASCADE"))
    key: Mapped[str] = mapped_column(String(200))  # in a reply's marker
    addressee: Mapped[str | None] = mapped_column(String(100), index=True)
    reacts_to: Mapped[int | None] = mapped_column(BigInteger)  # a comment's id; None for a reply
    content: Mapped[str] = mapped_column(StorableText)
    owed: Mapped[bool] = mapped_column(default=True)


class PullCheckRow(Work):
    """One stored script on one pull request's base and head."""

    __tablename__ = "pull_checks"
    __table_args__ = (FRESH_IDS,)

    pull_request_id: Mapped[int] = mapped_column(
        ForeignKey("pull_requests.id", ondelete="CASCADE"), index=True
    )
    job_id: Mapped[int] = mapped_column(ForeignKey("jobs.id", ondelete="CASCADE"), index=True)
    device: Mapped[Device] = mapped_column(String(20))
    state: Mapped[CheckState] = mapped_column(String(20), default="queued", index=True)
    claim_key: Mapped[str | None] = mapped_column(String(100))
    token: Mapped[str | None] = mapped_column(String(100))
    answer: Mapped[Any | None] = mapped_column(OptionalJSON)  # which holds nothing of the script

    def __str__(self) -> str:
        return f"pull request check {self.id}"


def request_comments(session: Session, which: ColumnElement[bool]) -> None:
    """A task under way keeps its lease, and a wait for GitHub its end."""
    values = {"requests": PullRequestRow.requests + 1, "due_at": func.coalesce(PullRequestRow.due_at, now())}
    session.execute(update(PullRequestRow).where(which).values(values))


def drop_pull_checks(session: Session, jobs: ColumnElement[bool]) -> None:
    """Before those jobs or their scripts go. A comment may name their issues, or wait for their answers."""
    theirs = delete(PullCheckRow).where(PullCheckRow.job_id.in_(select(JobRow.id).where(jobs)))
    if ids := set(session.scalars(theirs.returning(PullCheckRow.pull_request_id))):
        request_comments(session, PullRequestRow.id.in_(ids))
