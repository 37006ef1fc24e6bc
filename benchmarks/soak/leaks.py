"""Looking for the soak's markers where they must not be. Each script holds one, which no other text does."""

import re
from collections.abc import Iterator

import requests
from sqlalchemy import select

from benchmarks.soak.people import MARKER, People, Story
from bot.store.tables import Row
from testkit.deployment import Deployment

OVERVIEWS = ["heatmap", "regressions", "sweeps", "runners", "record"]


def leaks(deployment: Deployment, people: People) -> dict[str, str]:
    """Each marker that is out of place, with where it was found."""
    stories, github = people.stories, deployment.github
    removed = {marker for story in stories for marker in story.removed}
    # One that was transferred outlives the deletion of the repository that it left.
    gone = [story for story in stories if story.issue.deleted and not story.issue.moved_to]
    deleted = {marker for story in gone for marker in story.markers}
    hidden = {marker for story in stories if _is_hidden(story, people) for marker in story.markers}
    erased_by_operator = {marker for story in stories if story.is_erased for marker in story.markers}
    found = {}

    def search(place: str, text: str, forbidden: set[str]) -> None:
        found.update(dict.fromkeys(forbidden.intersection(MARKER.findall(text)), place))

    unwanted = removed | deleted | hidden
    for path, text in _public_pages(deployment, people):
        search(path, text, unwanted | erased_by_operator)
    for issue in github.issues.values():
        if not issue.deleted and issue.repository not in github.without_app:
            ours = "\n".join([*(each.body for each in issue.verdicts), *issue.replies])
            search(issue.source, ours, removed if issue.repository in github.private else unwanted)
    # Where the App has lost the whole repository, its text stays for KEEP_LOGS_DAYS.
    reachable = [story for story in stories if people.can_reach(story.issue)]
    erased = {marker for story in reachable for marker in story.markers} & (removed | deleted)
    with deployment.database() as session:
        for table in Row.metadata.sorted_tables:
            for row in session.execute(select(table)):
                search(f"table {table.name}", str(list(row)), erased | erased_by_operator)
    search("the log", deployment.processes.log(), unwanted)
    return found


def _is_hidden(story: Story, people: People) -> bool:
    return not story.issue.moved_to and story.issue.repository in people.github.private


def _public_pages(deployment: Deployment, people: People) -> Iterator[tuple[str, str]]:
    """The overviews, each issue that they list, and each address that an issue has had."""
    with requests.Session() as visitor:

        def get(path: str) -> tuple[str, str]:
            answer = visitor.get(f"{deployment.processes.address}/{path}", timeout=60)
            assert answer.status_code in (200, 404), f"/{path}: {answer.status_code}"
            return f"/{path}", answer.text

        addresses = {source.replace("#", "/") for story in people.stories for source in story.sources}
        for page in range(1, len(people.stories)):
            yield (listed := get(f"api/issues?page={page}"))
            addresses |= {
                "/".join(each) for each in re.findall(r'"repository":"(.*?)","number":(\d+)', listed[1])
            }
            if '"has_next":true' not in listed[1]:
                break
        yield from map(get, ["", "metrics", *OVERVIEWS, *(f"api/{each}" for each in OVERVIEWS)])
        for address in sorted(addresses):
            yield (answer := get(f"api/issues/{address}"))
            if not answer[1].startswith('{"error"'):
                yield get(f"issues/{address}")
