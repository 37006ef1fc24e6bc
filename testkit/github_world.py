"""What a local GitHub holds, and what people do there. Each deed leaves its webhook in `outbox`."""

import itertools
import threading
import time
import uuid
from collections import deque
from dataclasses import dataclass, field

from testkit import github_shapes as shapes
from testkit.samples import BODY, REPOSITORY, TITLE


@dataclass
class Event:
    id: int
    name: str
    payload: dict
    guid: str = field(default_factory=lambda: str(uuid.uuid4()))
    at: float = field(default_factory=time.time)
    arrived: bool = False


@dataclass(eq=False)
class Post:
    id: int
    author: str | None
    body: str | None
    created_at: float
    updated_at: float
    reactions: set[str] = field(default_factory=set)


@dataclass(eq=False, kw_only=True)
class Issue(Post):
    repository: str
    number: int
    title: str
    state: str = "open"
    closed_by: str | None = None
    locked: bool = False
    deleted: bool = False
    is_pull_request: bool = False
    moved_to: "Issue | None" = None
    comments: list[Post] = field(default_factory=list)
    labels: list[str] = field(default_factory=list)
    history: list[tuple[str, str, str | None]] = field(default_factory=list)  # event, actor and label

    @property
    def source(self):
        return f"{self.repository}#{self.number}"

    @property
    def verdicts(self):
        return [each for each in self._ours() if each.body.endswith("compile-triage: verdict -->")]

    @property
    def verdict(self):
        [comment] = self.verdicts
        return comment.body

    @property
    def replies(self):
        return [each.body for each in self._ours() if each not in self.verdicts]

    def _ours(self):
        return [comment for comment in self.comments if comment.author == shapes.APP_LOGIN]


class World:
    def __init__(self):
        self.address = None  # of the API, once it is served
        self.lock = threading.RLock()
        self.issues = {}  # by repository and number
        self.roles = {"maintainer": "write"}  # anyone else may read
        self.configs = {}  # by repository
        self.clones = {}  # by repository: the folder of a git checkout that holds its commits
        self.private = set()
        self.renamed = {}
        self.repository_ids = {}  # by name
        self.without_app = set()
        self.log = []
        self.outbox = deque()
        self._ids = itertools.count(2**33)  # real ids are past 32 bits
        self._seconds = itertools.count(int(time.time()))  # no two deeds share one

    def sent_events(self):
        """Return the events that have left the outbox. GitHub lists a delivery only once it has tried it."""
        logged = list(self.log)
        waiting = {event.id for event in list(self.outbox)}
        return [event for event in logged if event.id not in waiting]

    def skip_past(self, second):
        """For issues from a recording, whose ids and times new deeds must not repeat."""
        self._ids = itertools.count(2**34)
        self._seconds = itertools.count(max(second + 1, int(time.time())))

    def set_clock(self, second):
        """Each deed takes a second, so without this the times here run ahead of the bot's."""
        self._seconds = itertools.count(int(second))

    def id_of(self, repository):
        """A name that is new makes a repository, and ends a redirect."""
        if repository not in self.repository_ids:
            self.repository_ids[repository] = next(self._ids)
            self.renamed.pop(repository, None)
        return self.repository_ids[repository]

    def shape_of(self, repository):
        return shapes.repository(self.address, repository, repository in self.private, self.id_of(repository))

    def open_issue(self, body=BODY, title=TITLE, author="reporter", repository=REPOSITORY, **details):
        self.id_of(repository)
        now, number = next(self._seconds), 1 + sum(name == repository for name, _ in list(self.issues))
        issue = Issue(
            next(self._ids),
            author,
            body,
            now,
            now,
            repository=repository,
            number=number,
            title=title,
            **details,
        )
        self.issues[repository, number] = issue
        self._tell("opened", issue, author)
        return issue

    def edit(self, issue, body):
        before, issue.body = issue.body, body
        self._tell("edited", issue, issue.author, changes={"body": {"from": before}})

    def change(self, issue, action, by="maintainer", **values):
        vars(issue).update(values)
        if action in ("closed", "reopened"):
            issue.closed_by = by if action == "closed" else None
            issue.history.append((action, by, None))
        self._tell(action, issue, by)

    def transfer(self, issue, repository):
        comments, issue.comments = issue.comments, []
        issue.moved_to = self.open_issue(issue.body, issue.title, issue.author, repository, comments=comments)
        new_repository = self.shape_of(repository)
        changes = {"new_issue": shapes.issue(self.address, issue.moved_to), "new_repository": new_repository}
        self._tell("transferred", issue, "maintainer", changes=changes)
        return issue.moved_to

    def rename(self, old, new):
        """To another owner, it is a transfer, of which only the new owner's installation hears."""
        self.renamed = {name: new if to == old else to for name, to in self.renamed.items() if name != new}
        self.renamed[old] = new
        self.repository_ids[new] = self.repository_ids.pop(old)
        if old in self.configs:
            self.configs[new] = self.configs.pop(old)
        for names in (self.private, self.without_app):
            if old in names:
                names.symmetric_difference_update({old, new})
        for (repository, number), issue in list(self.issues.items()):
            if repository == old:
                issue.repository = new
                self.issues[new, number] = self.issues.pop((old, number))
        owner, name = old.split("/")
        if new.startswith(f"{owner}/"):
            self.tell_of_repository("renamed", new, changes={"repository": {"name": {"from": name}}})
        else:
            self.tell_of_repository(
                "transferred", new, changes={"owner": {"from": {"user": shapes.user(owner)}}}
            )

    def set_private(self, repository, private=True):
        (self.private.add if private else self.private.discard)(repository)
        self.tell_of_repository("privatized" if private else "publicized", repository)

    def delete_repository(self, repository):
        self.tell_of_repository("deleted", repository)
        for place in [place for place in self.issues if place[0] == repository]:
            self.issues.pop(place).deleted = True
        self.renamed = {name: to for name, to in self.renamed.items() if to != repository}
        del self.repository_ids[repository]
        self.configs.pop(repository, None)
        self.private.discard(repository)
        self.without_app.discard(repository)

    def set_installed(self, repository, installed):
        (self.without_app.discard if installed else self.without_app.add)(repository)
        shape = self.shape_of(repository)
        listed = [{key: shape[key] for key in ("id", "node_id", "name", "full_name", "private")}]
        payload = {
            "action": "added" if installed else "removed",
            "installation": shapes.installation(),
            "repository_selection": "selected",
            "repositories_added": listed if installed else [],
            "repositories_removed": [] if installed else listed,
            "requester": None,
            "sender": shapes.user("maintainer"),
        }
        self._emit("installation_repositories", payload)

    def say(self, issue, body, author="maintainer"):
        now = next(self._seconds)
        issue.comments.append(comment := Post(next(self._ids), author, body, now, now))
        self._tell("created", issue, author, comment)
        return comment

    def reword(self, issue, comment, body, editor=None):
        before, comment.body, comment.updated_at = comment.body, body, next(self._seconds)
        self._tell("edited", issue, editor or comment.author, comment, changes={"body": {"from": before}})

    def unsay(self, issue, comment, by="maintainer"):
        issue.comments.remove(comment)
        self._tell("deleted", issue, by, comment)

    def label(self, issue, name, by="maintainer"):
        if name not in issue.labels:
            issue.labels.append(name)
            issue.history.append(("labeled", by, name))
            self._tell("labeled", issue, by, label=shapes.label(name))

    def unlabel(self, issue, name, by="maintainer"):
        issue.labels.remove(name)
        issue.history.append(("unlabeled", by, name))
        self._tell("unlabeled", issue, by, label=shapes.label(name))

    def tell_of_repository(self, action, repository, **more):
        self._send("repository", action, repository, "maintainer", more)

    def _tell(self, action, issue, sender, comment=None, **more):
        issue.updated_at = next(self._seconds)
        more["issue"] = shapes.issue(self.address, issue)
        if comment:
            more["comment"] = shapes.comment(self.address, issue, comment)
        self._send("issue_comment" if comment else "issues", action, issue.repository, sender, more)

    def _send(self, name, action, repository, sender, more):
        payload = {
            "action": action,
            "repository": self.shape_of(repository),
            "installation": shapes.identity(shapes.INSTALLATION_ID),
            "sender": shapes.user(sender or "ghost"),
        }
        if repository not in self.without_app:
            self._emit(name, payload | more)

    def _emit(self, name, payload):
        event = Event(next(self._ids), name, payload)
        self.outbox.append(event)  # before the log, or `sent_events` could take it for sent
        self.log.append(event)
