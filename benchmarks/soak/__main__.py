"""Seeded deliveries and faults against real processes: python -m benchmarks.soak [--postgresql] [--seed N]

The seed fixes the deeds and the faults, but not how the processes interleave. Exit status 1 if any is lost,
if a private, removed or erased text is found, or if an issue is closed against a person.
"""

import argparse
import itertools
import json
import random
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import redis
from sqlalchemy import select, update

from benchmarks.soak.closing import FixedIssues
from benchmarks.soak.faults import CONTROLS, Faults
from benchmarks.soak.leaks import leaks
from benchmarks.soak.operating import Operator
from benchmarks.soak.people import People, Story
from bot.store.columns import now
from bot.store.deliveries import stored_guids
from bot.store.orphans import reachable_orphans
from bot.store.overview import failures
from bot.store.tables import IssueRow, OrphanRow, RepositoryRow
from testkit.deployment import Deployment
from testkit.postgres import Postgres
from workers.broker import CONTROL_QUEUE

# Waits are cut short, and the quotas and the pace lifted, so that it takes minutes and not days.
SETTINGS = {
    "LEASE_SECONDS": 5,
    "RETRY_SECONDS": 0.25,
    **dict.fromkeys(["AUTHOR_QUOTA", "REPOSITORY_QUOTA", "WRITES_PER_MINUTE", "WRITES_PER_HOUR"], 10**6),
}
DEED_SECONDS = 0.1
PATIENCE_SECONDS = 3600
CLOSING_SHARE = 0.15  # of the deeds
CLOSING_SECONDS = 60


def drive(
    faults: Faults, operator: Operator, fixed: FixedIssues, deliveries: int, fault_count: int
) -> Counter[str]:
    deployment, people, kinds = faults.deployment, faults.people, faults.all() | operator.all()
    # Not at the very start, where there is nothing to strike.
    moments = people.chance.sample(range(deliveries // 20, deliveries), fault_count)
    plan = dict(zip(moments, itertools.cycle(kinds)))  # each kind as often as any other
    operator.back_up()
    for moment in range(deliveries):
        if people.chance.random() < CLOSING_SHARE:
            fixed.act()
        else:
            with deployment.github.lock:
                people.act()
        operator.step()
        if moment in plan:
            kinds[plan[moment]]()
        if plan.get(moment + 1) != "deliveries out of order":
            deployment.deliver()
        deployment.revive()
        deployment.github.exchanges.clear()
        time.sleep(DEED_SECONDS)
    return Counter(plan.values())


def unstored(deployment: Deployment) -> int:
    guids = [event.guid for event in deployment.github.log]
    with deployment.database() as session:
        return len(guids) - len(stored_guids(session, guids))


def reread_all(deployment: Deployment) -> None:
    """Brings on each issue's turn to be read again, which would take a quarter of an hour to come round."""
    with deployment.database.begin() as session:
        session.execute(update(IssueRow).where(IssueRow.taken_up_at.is_not(None)).values(reread_at=None))
        session.execute(
            update(OrphanRow).where(OrphanRow.id.in_(reachable_orphans())).values(state="owed", due_at=now())
        )

    def have_turns_come() -> bool:
        waiting = select(IssueRow.id).join(RepositoryRow).where(IssueRow.reread_at.is_(None))
        waiting = waiting.where(RepositoryRow.missing_since.is_(None), IssueRow.state != "gone")
        with deployment.database() as session:
            return not session.scalar(waiting.limit(1)) and not broker.llen(CONTROL_QUEUE)

    with redis.Redis.from_url(deployment.broker_url) as broker:
        deployment.settle(have_turns_come, PATIENCE_SECONDS)


def close_the_rest(deployment: Deployment, fixed: FixedIssues) -> None:
    """End every notice, again and again, as one may have begun anew after a restore."""
    deadline = time.monotonic() + CLOSING_SECONDS
    for rounds in itertools.count(1):
        fixed.end_notices(fixed.issues)
        time.sleep(4 * SETTINGS["RETRY_SECONDS"])
        deployment.settle(lambda: True, PATIENCE_SECONDS)
        if rounds >= 3 and (fixed.are_all_closed() or time.monotonic() > deadline):
            return


def ending_of(story: Story, people: People, recorded: list[str]) -> str:
    issue = story.issue
    if len(issue.verdicts) > 1 or len(issue.replies) > story.typos:
        return "DOUBLED"
    if not story.is_ours:
        return "WRONGLY ANSWERED" if issue.comments else "not ours, and left alone"
    if issue.deleted or issue.moved_to or not people.can_reach(issue):
        return "deleted, transferred or out of the App's reach"
    if story.is_erased:
        is_retracted = not issue.labels and all("**Retracted**" in each.body for each in issue.verdicts)
        return "RETRACTION LOST" if story.retracted and not is_retracted else "erased"
    if issue.locked and f"{issue.source}, locked" in recorded:
        return "locked, and recorded"
    if not issue.verdicts:
        return "LOST"
    if len(issue.replies) < story.typos or not all(comment.reactions for comment in story.commands):
        return "COMMAND UNANSWERED"
    if "**Could not run**" in issue.verdict and any(
        each.startswith(f"{issue.source}, ") for each in recorded
    ):
        return "given up, as it kills its runner" if story.poisoned else "given up, and recorded"
    is_current = (
        all(word in issue.verdict for word in story.expected_words()) and "under way" not in issue.verdict
    )
    if story.removed:
        return "one comment, after a removal" if is_current else "STALE"
    has_labels = not issue.labels if story.retracted else ("regression" in issue.labels) == bool(story.script)
    return "one up-to-date comment" if is_current and has_labels else "STALE"


def soak(arguments: argparse.Namespace, postgres: Postgres | None, folder: Path) -> bool:
    started = time.monotonic()
    with Deployment(folder, postgres and postgres.new_database(), CONTROLS, **SETTINGS) as deployment:
        github = deployment.github
        people = People(github, random.Random(arguments.seed))
        faults = Faults(deployment, people, postgres)
        operator, fixed = Operator(deployment, people, folder), FixedIssues(deployment, people)
        struck = drive(faults, operator, fixed, arguments.deliveries, arguments.faults)
        operator.resume()
        deployment.settle(lambda: not unstored(deployment), PATIENCE_SECONDS)
        reread_all(deployment)
        deployment.settle(lambda: not unstored(deployment), PATIENCE_SECONDS)
        close_the_rest(deployment, fixed)
        with deployment.database() as session:
            recorded = [what for what, _ in failures(session)]
        endings = {
            f"{story.issue.source} ({story.issue.id})": ending_of(story, people, recorded)
            for story in people.stories
        } | fixed.endings()
        for issue in people.transferred:
            endings[issue.source] = ["LOST", "one comment after a transfer", "DOUBLED"][
                min(len(issue.verdicts), 2)
            ]
        wrong = {source: ending for source, ending in endings.items() if ending.isupper()}
        summary = {
            "seed": arguments.seed,
            "seconds": round(time.monotonic() - started),
            "deliveries of people's deeds": arguments.deliveries,
            "deliveries with the faults' and the echoes of our writes": len(github.log),
            "of those, fetched from GitHub's log": deployment.processes.log().count("it was missed"),
            "faults": dict(struck.most_common()),
            "hidden and removed": dict(people.deeds.most_common()),
            "objections to closing": dict(fixed.deeds.most_common()),
            "GitHub's faults that no request met": sum(
                map(len, [*github.faults_before.values(), *github.faults_after.values(), github.hooks])
            ),
            "issues": dict(Counter(endings.values()).most_common()),
            "failed deliveries": sum(what.startswith("delivery") for what in recorded),
            "comments doubled for a while": github.doubled,
            "wrong": wrong,
            "leaks": leaks(deployment, people),
        }
    print(json.dumps(summary, indent=2))
    return not (wrong or summary["leaks"] or summary["comments doubled for a while"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--postgresql", action="store_true")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--deliveries", type=int, default=1000)
    parser.add_argument("--faults", type=int, default=100)
    arguments = parser.parse_args()
    folder = Path(tempfile.mkdtemp(prefix="soak-"))
    print(f"The processes' log is {folder}/log", file=sys.stderr)
    postgres = Postgres() if arguments.postgresql else None
    try:
        sys.exit(not soak(arguments, postgres, folder))
    finally:
        if postgres:
            postgres.remove()


if __name__ == "__main__":
    main()
