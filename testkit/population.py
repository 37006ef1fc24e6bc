"""A tracker of made-up issues, for the pages. Their findings are real searches of made-up histories."""

import random
from datetime import timedelta
from functools import cache

from sqlalchemy import insert

from bot.reading.report import Report
from bot.store.columns import now
from bot.store.summaries import summarise
from bot.store.tables import ChangeRow, CheckRow, IssueRow, JobRow, RepositoryRow, RunnerRow, SweepRow
from testkit.fake_executor import SCRIPT, history_executor, triage
from workers.schema.reasons import Reason
from workers.schema.triage import Findings, ReportedEnvironment, ReportedFailure

RELEASES = [f"2.{minor}.{patch}" for minor in range(2, 12) for patch in (0, 1)]
REPOSITORIES = {1: "Acme/models", 2: "Acme/kernels", 3: "Acme/secret"}
SYMPTOMS = ["Wrong result from", "Graph break on", "torch.compile fails on", "Dynamo can't trace"]
SUBJECTS = ["cumsum", "set.update", "index_put_", "scaled_dot_product_attention", "a dataclass", "topk"]
CONDITIONS = ["with dynamic shapes", "under autocast", "with fullgraph=True", "in a backward pass", "on CPU"]
UNRUN = ["needs-repro", "needs-repro", "needs-gpu", "labelled"]
WAITING_SHARE = 100  # one issue in so many waits for a runner
SWEEPS = 30
AT_ONCE = 500


@cache
def outcome(kind):
    """A report and its findings, of which there are as many kinds as one likes."""
    dice = random.Random(kind)
    first = dice.randrange(len(RELEASES))
    end = first + dice.choice([1, 2, 4, 6, 99])
    reported = dice.choice(RELEASES[first:end])
    failure = ReportedFailure(type="Unsupported", message="cannot trace this")
    environment = ReportedEnvironment(torch=reported)
    report = Report(is_compile=True, snippet=SCRIPT, environment=environment, failure=failure)
    if kind % 4 == 3:
        findings = Findings(status=dice.choice(UNRUN), why=Reason("never-called"))
    else:
        bad = RELEASES[first:end] if kind % 10 != 6 else []
        history = " ".join(each + ("x" if each in bad else "+") for each in RELEASES)
        findings = triage(history_executor(history), reported, failure=failure)
    return report.model_dump(mode="json"), findings.model_dump(mode="json", exclude_defaults=True)


def populate(database, count, kinds=100):
    """The private repository has a tenth of the issues."""
    dice, moment = random.Random(0), now()
    with database.begin() as session:
        for name in REPOSITORIES.values():
            known = {"private": "secret" in name, "confirmed_at": moment + timedelta(days=1)}
            session.add(RepositoryRow(key=name.lower(), name=name, installation_id=1, **known))
        for name, device in (("cpu-1", "cpu"), ("cpu-2", "cpu"), ("gpu-1", "cuda")):
            session.add(RunnerRow(token=name, name=name, device=device, beat_at=moment + timedelta(days=1)))
    for start in range(1, count + 1, AT_ONCE):
        numbers = range(start, min(start + AT_ONCE, count + 1))
        with database.begin() as session:
            session.execute(insert(IssueRow), [_issue(each, count, dice, moment) for each in numbers])
            session.execute(insert(JobRow), [_job(each, each % kinds) for each in numbers])
            checks = [{"issue_id": each, "device": "cpu", "environment": ""} for each in numbers]
            session.execute(insert(CheckRow).values(checked_at=moment), checks)
            for number in numbers:
                summarise(session, number)
    with database.begin() as session:
        for night in range(SWEEPS, 0, -1):
            _sweep(session, moment - timedelta(days=night), count, dice)


def _issue(number, count, dice, moment):
    opened = moment - timedelta(hours=5 * (count - number + 1))
    return {
        "repository_id": dice.choices(list(REPOSITORIES), [6, 3, 1])[0] if number > 1 else 1,
        "number": number,
        "title": " ".join(map(dice.choice, (SYMPTOMS, SUBJECTS, CONDITIONS))),
        "body": SCRIPT * 40,
        "author": f"user{dice.randrange(500)}",
        "is_open": dice.random() < 0.7,
        "has_comments": True,
        "state": "published",
        **dict.fromkeys(("opened_at", "updated_at", "taken_up_at"), opened),
        "commented_at": opened + timedelta(seconds=dice.lognormvariate(5.5, 0.6)),
    }


def _job(number, kind):
    report, findings = outcome(kind)
    waits = number % WAITING_SHARE == 0
    return {
        "issue_id": number,
        "requester": "reporter",
        "priority": 1,
        "device": "cpu",
        "report": report,
        "state": "queued" if waits else "done",
        "findings": None if waits else findings,
        "status": None if waits else findings["status"],
        "retracted": number % 71 == 0,
    }


def _sweep(session, began, count, dice):
    versions = [f"torch 2.12.0.dev{began:%Y%m%d}"]
    times = {"created_at": began, "deadline": began, "finished_at": began + timedelta(minutes=40)}
    sizes = {"repros": count // 2, "checked": count // 2, "trials": count // 2}
    new = insert(SweepRow).values(running=None, nightly=True, matrix={}, versions=versions, **times, **sizes)
    sweep = session.scalar(new.returning(SweepRow.id))
    package, version = versions[0].split()
    for _ in range(dice.choice([0, 0, 1, 3])):
        kind = dice.choice(["fixed", "fixed", "back"])
        change = {"kind": kind, "package": package, "version": version, "summary": f"{kind} in {version}"}
        session.add(ChangeRow(sweep_id=sweep, issue_id=dice.randint(1, count), **change))
