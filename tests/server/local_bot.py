"""The whole bot in the test's process, with a list for a broker and time that passes when told to."""

from datetime import timedelta
from functools import partial

import pytest
from sqlalchemy import delete, select, update

from bot.github.app import GitHubApp
from bot.jobs import default_matrix
from bot.store.columns import UtcDateTime, after
from bot.store.marks import RECOVERED, clear_mark, set_mark
from bot.store.tables import (
    CheckRow,
    DeliveryRow,
    IssueRow,
    JobRow,
    MarkRow,
    OrphanRow,
    PullCheckRow,
    PullRequestRow,
    RegressionRow,
    Row,
)
from bot.tasks.dispatch import Context
from bot.tasks.recover import CHORE_TICKS, recover
from bot.tasks.worker import TASKS
from bot.web.app import create_app
from testkit import samples
from workers.broker import CONTROL_QUEUE
from workers.daemon.attempt import JobAttempt
from workers.daemon.bot_client import BotClient
from workers.schema.protocol import Presence

TOKEN = "a-token-for-runners"
# A test runs on both databases, unless other tests already send its SQL to PostgreSQL.
on_sqlite = pytest.mark.parametrize("database", ["sqlite"], indirect=True)


class Bot:
    def __init__(self, settings, database, listen, github):
        self.calls = []
        self.github = github
        self.database = database
        self.context = Context(
            settings,
            self.database,
            GitHubApp(settings),
            default_matrix(),
            self.calls.append,
            self.queue_length,
        )
        settings.private_folder("spool")
        app = create_app(settings, TOKEN, self.database, self.calls.append)
        self.http = app.test_client()
        self.address = listen(app)
        self.client = BotClient(self.address, TOKEN)
        self.claims = []

    def deliver(self, payload, event="issues", guid=None):
        assert self.http.post("/webhook", **samples.signed(payload, event, guid)).status_code == 202
        self.run_control()

    def receive(self, *events):
        for event in events:
            event.arrived = True
            self.deliver(event.payload, event.name, event.guid)

    def listen(self):
        """Takes in all that GitHub has to tell, the echoes of our own writes too."""
        self.run_control()
        while self.github.outbox:
            self.receive(self.github.outbox.popleft())

    def work(self, investigate=samples.investigate, device="cpu", follow=samples.follow_up):
        self.listen()
        while claim := self.claim(device=device):
            JobAttempt(self.client, claim).run(
                partial(follow, claim.follow_up) if claim.follow_up else investigate
            )
            self.listen()

    def triaged(self, *arguments, **details):
        issue = self.github.open_issue(*arguments, **details)
        self.work()
        return issue

    def queued(self, *arguments, **details):
        issue = self.github.open_issue(*arguments, **details)
        self.listen()
        return issue

    def claim(self, name="runner", device="cpu"):
        if claim := self.client.claim(Presence(name=name, device=device)):
            self.claims.append(claim)
        return claim

    def queue_length(self):
        return sum(call.queue == CONTROL_QUEUE for call in self.calls)

    def run_control(self):
        while call := next((call for call in self.calls if call.queue == CONTROL_QUEUE), None):
            self.calls.remove(call)
            TASKS[call.task](self.context, *call.arguments)

    def tick(self, *chores):
        """Of the chores, only those named come due."""
        with self.database.begin() as session:
            for name in CHORE_TICKS:
                set_mark(session, name, after(0))
            for name in (RECOVERED, *chores):
                clear_mark(session, name)
        recover(self.context)
        self.listen()

    def end_waits(self):
        with self.database.begin() as session:
            for table in (
                DeliveryRow,
                IssueRow,
                JobRow,
                CheckRow,
                RegressionRow,
                PullRequestRow,
                PullCheckRow,
                OrphanRow,
            ):
                session.execute(update(table).where(table.due_at.is_not(None)).values(due_at=after(-1)))
            session.execute(update(JobRow).values(held_until=after(-1)))
            session.execute(delete(MarkRow).where(MarkRow.name.startswith("limit")))

    def tick_later(self):
        self.end_waits()
        self.tick()

    def let_pass(self, **span):
        """Moves every stored time back."""
        with self.database.begin() as session:
            for mapper in Row.registry.mappers:
                names = [column.name for column in mapper.columns if isinstance(column.type, UtcDateTime)]
                for row in session.scalars(select(mapper)).all():
                    for name in names:
                        setattr(row, name, getattr(row, name) and getattr(row, name) - timedelta(**span))

    def public_text(self):
        """All that a visitor gets of the overviews, and of each stored issue."""
        issues = [f"issues/{row.source.replace('#', '/')}" for row in self.rows(IssueRow)]
        views = ["issues", "heatmap", "regressions", "sweeps", "runners", "record", *issues]
        paths = ["/metrics", *(f"{prefix}/{view}" for view in views for prefix in ("", "/api"))]
        return "".join(self.http.get(path, follow_redirects=True).text for path in paths)

    def stored_text(self):
        with self.database() as session:
            return str(
                [list(row) for table in Row.metadata.sorted_tables for row in session.execute(select(table))]
            )

    def rows(self, table):
        with self.database() as session:
            return list(session.scalars(select(table).order_by(*table.__table__.primary_key)))

    def row(self, table):
        [row] = self.rows(table)
        return row
