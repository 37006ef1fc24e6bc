"""The whole bot in the test's process, with a list for a broker and time that passes when told to."""

from sqlalchemy import select, update

from bot.github.app import GitHubApp
from bot.store.database import open_database
from bot.store.tables import DeliveryRow, IssueRow, JobRow, after
from bot.tasks.context import Context
from bot.tasks.control import TASKS
from bot.tasks.recover import recover
from bot.web.app import create_app
from tests.server.samples import signed
from workers.attempt import Attempt
from workers.bot_client import BotClient
from workers.broker import CONTROL_QUEUE
from workers.messages import Matrix

TOKEN = "a-token-for-runners"


class Bot:
    def __init__(self, settings, listen, device="cpu"):
        self.calls = []
        self.database = open_database(settings)
        matrix = Matrix(device=device)
        self.context = Context(settings, self.database, GitHubApp(settings), matrix, self.calls.append)
        app = create_app(settings, TOKEN, self.database, self.calls.append)
        self.http = app.test_client()
        self.address = listen(app)

    def deliver(self, payload, **options):
        assert self.http.post("/webhook", **signed(payload, **options)).status_code == 202
        self.run_control()

    def run_control(self):
        while call := next((call for call in self.calls if call.queue == CONTROL_QUEUE), None):
            self.calls.remove(call)
            TASKS[call.task](self.context, call.row_id)

    def run_runner(self, investigate):
        while self.calls:
            Attempt(self.client(self.calls.pop(0).row_id)).run(investigate)
            self.run_control()

    def client(self, job_id=1):
        return BotClient(self.address, TOKEN, job_id)

    def tick(self):
        recover(self.context)
        self.run_control()

    def end_waits(self):
        with self.database.begin() as session:
            for table in (DeliveryRow, IssueRow, JobRow):
                session.execute(update(table).where(table.due_at.is_not(None)).values(due_at=after(-1)))
            session.execute(update(JobRow).values(held_until=after(-1)))

    def tick_later(self):
        self.end_waits()
        self.tick()

    def rows(self, table):
        with self.database() as session:
            return list(session.scalars(select(table)))

    def row(self, table):
        [row] = self.rows(table)
        return row
