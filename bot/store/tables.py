"""The database's tables. A change here needs a migration in migrations/versions."""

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
# The state of an issue's comment and labels. `quiet`: there has been nothing to post so far.
# `held`: they wait for the configuration to be fixed.
IssueState = Literal["quiet", "publishing", "published", "shadow", "held", "locked", "gone", "failed"]
JobState = Literal["queued", "running", "done", "failed", "cancelled"]
# `adding` and `removing` are stored before the request to GitHub, because its answer may never come.
LabelState = Literal["adding", "ours", "removing", "refused"]
CheckState = Literal["idle", "queued", "running", "done", "failed"]
# `broken` and `uninstallable` tell the operator about a version, and belong to no issue.
ChangeKind = Literal["fixed", "back", "withdrawn", "regression", "broken", "uninstallable"]
FilingState = Literal["pending", "filed", "failed"]
# `held`: only a retraction is left to do, and it waits for the end of a pause.
OrphanState = Literal["idle", "owed", "held", "failed"]

ACTIVE = ("queued", "running")  # the states of a job or a check that has not ended
NAMELESS = "~"  # marks a repository that has lost its name; GitHub allows no ~ in a name
OptionalJSON = StorableJSON(none_as_null=True)
# By default SQLite reuses a deleted row's id, so a late report could change the wrong row.
NEVER_REUSE_IDS = {"sqlite_autoincrement": True}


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
    """A row that stands for work to do, which one process at a time leases."""

    __abstract__ = True

    # When the lease or the wait ends, and `recover` picks the row up. None if there is nothing to wait for.
    due_at: Mapped[datetime | None] = mapped_column(UtcDateTime, index=True)
    # Rises with each lease, so that a write from an earlier holder no longer matches the row.
    attempt: Mapped[int] = mapped_column(default=0)
    failures: Mapped[int] = mapped_column(default=0)
    note: Mapped[str | None] = mapped_column(TruncatedText)  # why it was ignored, postponed or given up


class ControlWork(Work):
    """Work that the bot's own tasks do, and not a runner. `failures` counts errors from GitHub."""

    __abstract__ = True

    unfinished: Mapped[int] = mapped_column(default=0)  # attempts in a row that began and never ended


class DeliveryRow(ControlWork):
    """A webhook event from GitHub. Its work is to run the `ingest` task on it."""

    __tablename__ = "deliveries"
    __table_args__ = (Index(None, "created_at"), NEVER_REUSE_IDS)

    guid: Mapped[str] = mapped_column(String(100), unique=True)
    event: Mapped[str] = mapped_column(String(100))
    payload: Mapped[bytes] = mapped_column(deferred=True)  # emptied once it has been read
    state: Mapped[DeliveryState] = mapped_column(String(20), default="pending", index=True)
    issue_id: Mapped[int | None] = mapped_column(ForeignKey("issues.id", ondelete="SET NULL"), index=True)
    # GitHub's id of the issue that the event edits. That issue's page is hidden until the event is handled.
    edits_issue: Mapped[int | None] = mapped_column(BigInteger)


class RepositoryRow(Numbered):
    __tablename__ = "repositories"

    # None where an earlier release made the row, until GitHub is asked.
    github_id: Mapped[int | None] = mapped_column(BigInteger, index=True, unique=True)
    key: Mapped[str] = mapped_column(String(200), unique=True)  # the name in lower case
    name: Mapped[str] = mapped_column(String(200))
    installation_id: Mapped[int] = mapped_column(BigInteger)
    private: Mapped[bool]
    # When GitHub last confirmed that the repository is public and has the App.
    confirmed_at: Mapped[datetime | None] = mapped_column(UtcDateTime)
    hidden_at: Mapped[datetime | None] = mapped_column(UtcDateTime)  # when an event last denied that
    missing_since: Mapped[datetime | None] = mapped_column(UtcDateTime)  # deleted, or out of the App's reach
    config: Mapped[Any | None] = mapped_column(OptionalJSON)  # the last valid file, if there is one
    config_mistake: Mapped[str | None] = mapped_column(TruncatedText)
    config_missing_since: Mapped[datetime | None] = mapped_column(UtcDateTime)

    @property
    def is_nameless(self) -> bool:
        """Return whether the repository was deleted, or another repository has taken its name."""
        return NAMELESS in self.key

    @property
    def last_name(self) -> str:
        return self.name.partition(NAMELESS)[0]


class FormerNameRow(Row):
    __tablename__ = "former_names"

    key: Mapped[str] = mapped_column(String(200), primary_key=True)  # the name in lower case
    repository_id: Mapped[int] = mapped_column(ForeignKey("repositories.id", ondelete="CASCADE"))


class IssueRow(ControlWork):
    """An issue that the bot has seen. Its work is to bring its comment and labels on GitHub up to date."""

    __tablename__ = "issues"
    __table_args__ = (
        UniqueConstraint("repository_id", "number"),
        # Every page asks which issues are hidden. Without this index, SQLite reads every issue's body.
        Index("ix_issues_withheld", "shadowed", "state", "missing_since", "github_id"),
        NEVER_REUSE_IDS,
    )

    repository_id: Mapped[int] = mapped_column(ForeignKey("repositories.id"))
    repository: Mapped[RepositoryRow] = relationship(lazy="selectin")
    number: Mapped[int]

    # These columns are copied from the newest event.
    github_id: Mapped[int | None] = mapped_column(BigInteger, index=True)
    title: Mapped[str] = mapped_column(StorableText)
    body: Mapped[str] = mapped_column(StorableText)
    author: Mapped[str | None] = mapped_column(String(100))
    is_open: Mapped[bool]
    has_comments: Mapped[bool]
    opened_at: Mapped[datetime] = mapped_column(UtcDateTime)
    updated_at: Mapped[datetime] = mapped_column(UtcDateTime)

    # The digests of people's comments as last read, by id. None if an earlier release read them.
    comment_digests: Mapped[dict[str, str] | None] = mapped_column(OptionalJSON, default=dict)
    # When the issue was last compared with GitHub. None asks for that to happen next.
    reread_at: Mapped[datetime | None] = mapped_column(UtcDateTime, default=now, index=True)
    missing_since: Mapped[datetime | None] = mapped_column(UtcDateTime, index=True)  # GitHub doesn't show it
    moved_to: Mapped[str | None] = mapped_column(Text)  # owner/repo#123, after a transfer

    revision: Mapped[int] = mapped_column(default=0)  # rises with each event, to detect concurrent ones
    watched: Mapped[bool] = mapped_column(default=False)  # we saw it opened, or were asked to triage it
    taken_up_at: Mapped[datetime | None] = mapped_column(UtcDateTime, index=True)  # when it got its first job
    # The decision to triage it waits until the repository's configuration is fixed.
    deferred: Mapped[bool] = mapped_column(default=False, server_default=false())
    # A command or a backfill asked for a comment although the issue is closed.
    wanted_while_closed: Mapped[bool] = mapped_column(default=False, server_default=false())
    # Its verdict was made in shadow mode, and stays private when that ends.
    shadowed: Mapped[bool] = mapped_column(default=False, server_default=false())
    # Its shadow verdict has not been written to the journal yet.
    owes_journal: Mapped[bool] = mapped_column(default=False, server_default=false(), index=True)
    muted: Mapped[bool] = mapped_column(default=False)
    retracted: Mapped[bool] = mapped_column(default=False)

    state: Mapped[IssueState] = mapped_column(String(20), default="quiet", index=True)
    requests: Mapped[int] = mapped_column(default=0)  # rises with each request to publish
    comment_id: Mapped[int | None] = mapped_column(BigInteger)
    commented_at: Mapped[datetime | None] = mapped_column(UtcDateTime, index=True)  # the first time
    # Our comment may still quote text that its author has removed.
    quotes_removed_text: Mapped[bool] = mapped_column(default=False, server_default=false())
    closing: Mapped[ClosingState | None] = mapped_column(String(20))
    closes_at: Mapped[datetime | None] = mapped_column(UtcDateTime)  # as announced
    announcement_id: Mapped[int | None] = mapped_column(BigInteger)  # the comment that `closes_at` is for
    # The digests that the issue's text and people's comments had when the verdict was made.
    verdict_digests: Mapped[dict[str, str] | None] = mapped_column(OptionalJSON)

    @property
    def source(self) -> str:
        return f"{self.repository.name}#{self.number}"


def _issue_foreign_key(*, primary_key: bool = False, index: bool = False) -> Mapped[int]:
    return mapped_column(ForeignKey("issues.id", ondelete="CASCADE"), primary_key=primary_key, index=index)


class CommandRow(Numbered):
    """A slash command, or a mistyped one. It is stored so that editing its comment doesn't run it again."""

    __tablename__ = "commands"
    __table_args__ = (UniqueConstraint("issue_id", "comment_id", "digest"),)

    issue_id: Mapped[int] = _issue_foreign_key()
    comment_id: Mapped[int] = mapped_column(BigInteger)
    digest: Mapped[str] = mapped_column(String(64))
    written_at: Mapped[datetime] = mapped_column(UtcDateTime)
    author: Mapped[str] = mapped_column(String(100))
    by_maintainer: Mapped[bool]
    command: Mapped[Any | None] = mapped_column(OptionalJSON)  # None for a typo or a refusal


class NoticeBase(Numbered):
    """A reaction to a comment, or a reply, that the bot has to post or has posted."""

    __abstract__ = True

    key: Mapped[str] = mapped_column(String(200))  # identifies a reply, in its hidden marker
    addressee: Mapped[str | None] = mapped_column(String(100), index=True)
    reacts_to: Mapped[int | None] = mapped_column(BigInteger)  # a comment's id; None for a reply
    content: Mapped[str] = mapped_column(StorableText)
    owed: Mapped[bool] = mapped_column(default=True)


class NoticeRow(NoticeBase):
    """A reaction or a reply on an issue. The verdict comment is not one of these."""

    __tablename__ = "notices"
    __table_args__ = (UniqueConstraint("issue_id", "key"),)

    issue_id: Mapped[int] = _issue_foreign_key()


class LabelRow(Row):
    __tablename__ = "labels"

    issue_id: Mapped[int] = _issue_foreign_key(primary_key=True)
    key: Mapped[str] = mapped_column(Text, primary_key=True)  # the name in lower case
    state: Mapped[LabelState] = mapped_column(String(20))


class JobRow(Work):
    __tablename__ = "jobs"
    __table_args__ = (Index(None, "has_logs", "finished_at"), NEVER_REUSE_IDS)

    issue_id: Mapped[int] = _issue_foreign_key(index=True)
    delivery: Mapped[str | None] = mapped_column(String(100))  # its guid, for the logs
    requester: Mapped[str] = mapped_column(String(100), index=True)
    priority: Mapped[int]  # the lowest goes first
    report: Mapped[Any] = mapped_column(StorableJSON)
    job: Mapped[Any | None] = mapped_column(OptionalJSON)  # None when there was nothing to run
    device: Mapped[Device | None] = mapped_column(String(20))  # the device that was asked for

    # A follow-up is a job too. Its `findings` are a FollowUpResult, and it has no `status`.
    follows: Mapped[int | None]  # the job whose verdict it adds to
    wishes: Mapped[Any | None] = mapped_column(OptionalJSON)  # a FollowUpRequest
    heard: Mapped[int | None]  # the id of the issue's last command when it was queued

    state: Mapped[JobState] = mapped_column(String(20), default="queued", index=True)
    held_until: Mapped[datetime] = mapped_column(UtcDateTime, default=now)  # no runner gets it earlier
    started_at: Mapped[datetime | None] = mapped_column(UtcDateTime, index=True)  # the first claim
    claim_key: Mapped[str | None] = mapped_column(String(100))
    token: Mapped[str | None] = mapped_column(String(100))  # the name of the claiming runner's token
    runner: Mapped[str | None] = mapped_column(TruncatedText)
    ran_on: Mapped[Device | None] = mapped_column(String(20))
    step: Mapped[str | None] = mapped_column(TruncatedText)

    finished_at: Mapped[datetime | None] = mapped_column(UtcDateTime)
    findings: Mapped[Any | None] = mapped_column(OptionalJSON)
    status: Mapped[Status | None] = mapped_column(String(30))  # copied from `findings`
    unusable: Mapped[bool] = mapped_column(default=False)  # it asked for the impossible; see `note`
    retracted: Mapped[bool] = mapped_column(default=False)
    has_logs: Mapped[bool] = mapped_column(default=True)
    text_state: Mapped[TextState] = mapped_column(String(20), default="current", server_default="current")

    @property
    def is_active(self) -> bool:
        return self.state in ACTIVE

    def __str__(self) -> str:
        return f"delivery {self.delivery}, job {self.id}"


class TrialRow(Row):
    """One trial that a runner reported. Attempt 0 holds the trials reused from the issue's previous job."""

    __tablename__ = "trials"

    job_id: Mapped[int] = mapped_column(ForeignKey("jobs.id", ondelete="CASCADE"), primary_key=True)
    attempt: Mapped[int] = mapped_column(primary_key=True)
    position: Mapped[int] = mapped_column(primary_key=True)
    trial: Mapped[Any] = mapped_column(StorableJSON)


class SummaryRow(Row):
    """What the web pages list, search and count about a triaged issue. It is derived from other tables."""

    __tablename__ = "summaries"
    # These indexes cover the pages' counts and searches, so that those never read the rows.
    __table_args__ = (
        Index(
            "ix_summaries_search",
            *("opened_at", "issue_id", "repository_id", "status", "is_open", "kind", "layer", "package"),
            *("is_regression", "is_fixed"),
        ),
        Index("ix_summaries_status", "was_retracted", "status", "repository_id", "issue_id"),
    )

    issue_id: Mapped[int] = _issue_foreign_key(primary_key=True)
    repository_id: Mapped[int]
    opened_at: Mapped[datetime] = mapped_column(UtcDateTime)
    is_open: Mapped[bool]
    status: Mapped[str] = mapped_column(String(30))  # the verdict's, or else `retracted` or `pending`
    was_retracted: Mapped[bool]  # true if any of its verdicts was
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
    """A release in which an issue's bug appeared or was fixed. It is a part of the issue's summary."""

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
    """One run of all stored repros on new releases. Once it ends, its results are in `changes`."""

    __tablename__ = "sweeps"

    # True or NULL, so that the database allows one at a time.
    running: Mapped[bool | None] = mapped_column(unique=True, default=True)
    nightly: Mapped[bool]  # begun by the clock, and not by the command
    matrix: Mapped[Any] = mapped_column(StorableJSON)  # that of the process that began it
    deadline: Mapped[datetime] = mapped_column(UtcDateTime)
    finished_at: Mapped[datetime | None] = mapped_column(UtcDateTime)
    repros: Mapped[int] = mapped_column(default=0)  # the checks that it set out to make
    checked: Mapped[int] = mapped_column(default=0)  # the checks that it has finished
    trials: Mapped[int] = mapped_column(default=0)
    # The new versions that it tried, such as "torch 2.6.0".
    versions: Mapped[list[str]] = mapped_column(StorableJSON, default=list)


class CheckRow(Work):
    """What each sweep runs: an issue's repro, a repository's watched tests, or one of our probe scripts."""

    __tablename__ = "checks"
    __table_args__ = (NEVER_REUSE_IDS,)

    issue_id: Mapped[int | None] = mapped_column(ForeignKey("issues.id", ondelete="CASCADE"), unique=True)
    repository_id: Mapped[int | None] = mapped_column(ForeignKey("repositories.id"), index=True, unique=True)
    probe: Mapped[str | None] = mapped_column(String(200), unique=True)
    job_id: Mapped[int | None]  # the job whose findings the check updates
    device: Mapped[Device] = mapped_column(String(20))
    environment: Mapped[str] = mapped_column(StorableText)  # checks that share it run together
    checked_at: Mapped[datetime | None] = mapped_column(UtcDateTime)

    state: Mapped[CheckState] = mapped_column(String(20), default="idle", index=True)
    claim_key: Mapped[str | None] = mapped_column(String(100))
    token: Mapped[str | None] = mapped_column(String(100))
    watch: Mapped[Any | None] = mapped_column(OptionalJSON, deferred=True)  # a WatchState
    # The trials so far, while the check has not ended.
    trials: Mapped[Any] = mapped_column(StorableJSON, default=dict, deferred=True)
    result: Mapped[Any | None] = mapped_column(OptionalJSON, deferred=True)  # kept until the sweep ends

    def __str__(self) -> str:
        return f"check {self.id}"


class ChangeRow(Numbered):
    """One result of a sweep, such as a fix. A regression gets its `issue_id` once it is filed."""

    __tablename__ = "changes"

    sweep_id: Mapped[int] = mapped_column(ForeignKey("sweeps.id", ondelete="CASCADE"), index=True)
    kind: Mapped[ChangeKind] = mapped_column(String(20))
    issue_id: Mapped[int | None] = mapped_column(ForeignKey("issues.id", ondelete="CASCADE"), index=True)
    package: Mapped[str] = mapped_column(String(100))
    version: Mapped[str] = mapped_column(String(100))
    # Plain text that stands alone: "fixed in 2.6.0". It never quotes another issue, or a runner's paths.
    summary: Mapped[str] = mapped_column(TruncatedText)


class RegressionRow(ControlWork):
    """A group of watched tests that began to fail for one cause. Its work is to file an issue for them."""

    __tablename__ = "regressions"
    __table_args__ = (NEVER_REUSE_IDS,)

    change_id: Mapped[int | None] = mapped_column(ForeignKey("changes.id", ondelete="SET NULL"))
    repository: Mapped[str] = mapped_column(String(200))  # where it is filed
    repository_id: Mapped[int | None] = mapped_column(ForeignKey("repositories.id"))  # None for the probes'
    state: Mapped[FilingState] = mapped_column(String(20), default="pending", index=True)
    regression: Mapped[Any] = mapped_column(StorableJSON)


class PullRequestRow(ControlWork):
    """A pull request that a maintainer wants checked. Its work is to bring our comment up to date."""

    __tablename__ = "pull_requests"
    __table_args__ = (UniqueConstraint("repository_id", "number"), NEVER_REUSE_IDS)

    repository_id: Mapped[int] = mapped_column(ForeignKey("repositories.id", ondelete="CASCADE"))
    repository: Mapped[RepositoryRow] = relationship(lazy="selectin")
    number: Mapped[int]
    asked_in: Mapped[int] = mapped_column(BigInteger)  # the last `check` or `cancel` comment's id, or 0
    is_cancelled: Mapped[bool] = mapped_column(default=False)
    requests: Mapped[int] = mapped_column(default=0)  # rises with each request to publish
    comment_id: Mapped[int | None] = mapped_column(BigInteger)

    @property
    def source(self) -> str:
        return f"{self.repository.name}#{self.number}"


class PullNoticeRow(NoticeBase):
    """A reaction or a reply on a pull request. It never quotes the comment that it answers."""

    __tablename__ = "pull_notices"
    __table_args__ = (UniqueConstraint("pull_request_id", "key"),)

    pull_request_id: Mapped[int] = mapped_column(ForeignKey("pull_requests.id", ondelete="CASCADE"))


class PullCheckRow(Work):
    """A run of one issue's stored script on a pull request's base and head."""

    __tablename__ = "pull_checks"
    __table_args__ = (NEVER_REUSE_IDS,)

    pull_request_id: Mapped[int] = mapped_column(
        ForeignKey("pull_requests.id", ondelete="CASCADE"), index=True
    )
    job_id: Mapped[int] = mapped_column(ForeignKey("jobs.id", ondelete="CASCADE"), index=True)
    device: Mapped[Device] = mapped_column(String(20))
    state: Mapped[CheckState] = mapped_column(String(20), default="queued", index=True)
    claim_key: Mapped[str | None] = mapped_column(String(100))
    token: Mapped[str | None] = mapped_column(String(100))
    answer: Mapped[Any | None] = mapped_column(OptionalJSON)  # it holds no text of the script

    def __str__(self) -> str:
        return f"pull request check {self.id}"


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
    """A named timestamp, such as when a periodic task last ran or when a rate limit ends."""

    __tablename__ = "marks"

    name: Mapped[str] = mapped_column(String(100), primary_key=True)
    at: Mapped[datetime] = mapped_column(UtcDateTime)


class WriteRow(Numbered):
    """One write to GitHub within the last hour. These rows are counted to limit the rate of writes."""

    __tablename__ = "writes"

    installation_id: Mapped[int] = mapped_column(BigInteger, index=True)


class SignInRow(Row):
    """A browser that is signed in with the operator's token."""

    __tablename__ = "sign_ins"

    digest: Mapped[str] = mapped_column(String(64), primary_key=True)  # of the key in its cookie
    ends_at: Mapped[datetime] = mapped_column(UtcDateTime)


class RefusedRunnerRow(Row):
    """A runner that gets no work because its version differs from the bot's."""

    __tablename__ = "refused_runners"

    token: Mapped[str] = mapped_column(String(100), primary_key=True)
    name: Mapped[str] = mapped_column(String(200), primary_key=True)
    version: Mapped[str | None] = mapped_column(TruncatedText)  # None if its request named none
    device: Mapped[Device] = mapped_column(String(20), server_default="cpu")
    shown_until: Mapped[datetime] = mapped_column(UtcDateTime)


class SuspendedTokenRow(Row):
    """A restored token that may have been revoked since its backup. It is refused until it is confirmed."""

    __tablename__ = "suspended_tokens"

    name: Mapped[str] = mapped_column(ForeignKey("tokens.name", ondelete="CASCADE"), primary_key=True)


class ErasedIssueRow(Row):
    """The id of an issue that the operator has erased, kept so that later events don't store it again."""

    __tablename__ = "erased_issues"

    github_id: Mapped[int] = mapped_column(BigInteger, primary_key=True, autoincrement=False)


class OrphanRow(ControlWork):
    """An erased or transferred issue that still has comments of ours on GitHub.

    Its work is to withdraw those comments if text that they quote is removed, and to obey `/triage retract`.
    """

    __tablename__ = "orphans"
    __table_args__ = (UniqueConstraint("repository_id", "number"), NEVER_REUSE_IDS)

    repository_id: Mapped[int] = mapped_column(ForeignKey("repositories.id", ondelete="CASCADE"))
    repository: Mapped[RepositoryRow] = relationship(lazy="selectin")
    number: Mapped[int]
    github_id: Mapped[int | None] = mapped_column(BigInteger)
    quotes: Mapped[Any] = mapped_column(StorableJSON)  # a `Quotes`, which holds digests and no text
    state: Mapped[OrphanState] = mapped_column(String(20), default="idle")
    requests: Mapped[int] = mapped_column(default=0)  # rises with each request to check our comments
    reread_at: Mapped[datetime] = mapped_column(UtcDateTime, default=now)

    @property
    def source(self) -> str:
        return f"{self.repository.name}#{self.number}"


class ShadowHoldRow(Row):
    """An issue whose private shadow verdict was lost in a restore. Its replacement stays private too."""

    __tablename__ = "shadow_holds"

    github_id: Mapped[int] = mapped_column(BigInteger, primary_key=True, autoincrement=False)
    until: Mapped[datetime] = mapped_column(UtcDateTime)  # a run that is asked for after this is public


class JournalRow(Row):
    """The path of a journal file. Each revoke and erase is written to it, for a later restore to replay."""

    __tablename__ = "journals"

    path: Mapped[str] = mapped_column(Text, primary_key=True)


def request_pull_comments(session: Session, which: ColumnElement[bool]) -> None:
    """Ask for our comments on these pull requests to be updated. A running lease or wait is not cut short."""
    values = {"requests": PullRequestRow.requests + 1, "due_at": func.coalesce(PullRequestRow.due_at, now())}
    session.execute(update(PullRequestRow).where(which).values(values))


def drop_pull_checks(session: Session, jobs: ColumnElement[bool]) -> None:
    """Delete the pull request checks of these jobs, and ask for the comments that show them to be updated."""
    dropped = delete(PullCheckRow).where(PullCheckRow.job_id.in_(select(JobRow.id).where(jobs)))
    if ids := set(session.scalars(dropped.returning(PullCheckRow.pull_request_id))):
        request_pull_comments(session, PullRequestRow.id.in_(ids))
