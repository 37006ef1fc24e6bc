"""A local GitHub for PyGithub to talk to. It checks the App's JWT, its tokens and their permissions."""

import base64
import os
import secrets
import subprocess
import time
from collections import defaultdict
from dataclasses import dataclass
from functools import wraps
from urllib.parse import urlencode

import jwt
from flask import Flask, abort, make_response, request
from werkzeug.exceptions import HTTPException

from testkit import github_shapes as shapes
from testkit.github_shapes import APP_ID, APP_LOGIN, INSTALLATION_ID
from testkit.github_world import World
from testkit.samples import SECRET, pem

REPO = "/repos/<owner>/<name>"
ISSUE = f"{REPO}/issues/<int:number>"
COMMENT = f"{REPO}/issues/comments/<int:comment_id>"
BAD_GATEWAY = ("<html>Bad gateway</html>", 502)
MANIFEST_CODE = "a-code"
ROUTES = {
    "get_app": ("GET", "/app"),
    "convert_manifest": ("POST", "/app-manifests/<code>/conversions"),
    "create_token": ("POST", f"/app/installations/{INSTALLATION_ID}/access_tokens"),
    "list_installations": ("GET", "/app/installations"),
    "list_deliveries": ("GET", "/app/hook/deliveries"),
    "get_delivery": ("GET", "/app/hook/deliveries/<int:delivery_id>"),
    "get_installation": ("GET", f"{REPO}/installation"),
    "list_repositories": ("GET", "/installation/repositories"),
    "get_repository": ("GET", REPO),
    "get_file": ("GET", f"{REPO}/contents/<path:path>"),
    "get_permission": ("GET", f"{REPO}/collaborators/<login>/permission"),
    "list_issues": ("GET", f"{REPO}/issues"),
    "create_issue": ("POST", f"{REPO}/issues"),
    "get_issue": ("GET", ISSUE),
    "edit_issue": ("PATCH", ISSUE),
    "list_events": ("GET", f"{ISSUE}/events"),
    "list_comments": ("GET", f"{ISSUE}/comments"),
    "create_comment": ("POST", f"{ISSUE}/comments"),
    "get_comment": ("GET", COMMENT),
    "edit_comment": ("PATCH", COMMENT),
    "delete_comment": ("DELETE", COMMENT),
    "react": ("POST", f"{COMMENT}/reactions"),
    "add_labels": ("POST", f"{ISSUE}/labels"),
    "remove_label": ("DELETE", f"{ISSUE}/labels/<path:label>"),
}
WRITES = {name for name, (method, path) in ROUTES.items() if method != "GET" and path.startswith(REPO)}


@dataclass(frozen=True)
class Exchange:
    method: str
    path: str  # still escaped
    query: dict
    body: object
    status: int
    reply: object


def refuse(status, message, headers=None):
    abort(make_response({"message": message}, status, headers or {}))


def limit(status, seconds):
    return {"message": "You have exceeded a secondary rate limit"}, status, {"Retry-After": str(seconds)}


def paged(items, shape, by="page"):
    page, size = request.args.get(by, 1, int), min(request.args.get("per_page", 30, int), 100)
    following = f'<{request.base_url}?{urlencode({**request.args, by: page + 1})}>; rel="next"'
    link = {"Link": following} if len(items) > page * size else {}
    return [shape(item) for item in items[(page - 1) * size : page * size]], link


class GitHub(World):
    def __init__(self, key):
        super().__init__()
        self.tokens = {}  # with their permissions
        self.token_seconds = 3600
        self.requests = []  # the name of each route that was asked
        self.exchanges = []
        self.faults_before = defaultdict(list)  # by route: answers to give in place of the work
        self.faults_after = defaultdict(list)  # and answers to give once the work is done
        self.hooks = {}  # by route: something that happens once, while the request is under way
        self.unlisted = set()  # comments that the list doesn't show yet
        self.doubled = 0  # comments that were posted beside one with the same marker
        self._key = key
        self.app = Flask(__name__)
        self.app.before_request(self._before)
        self.app.after_request(self._after)
        self.app.register_error_handler(HTTPException, lambda error: ({"message": error.name}, error.code))
        for name, (method, path) in ROUTES.items():
            self.app.add_url_rule(path, name, self._resolving(getattr(self, name)), methods=[method])
        self.app.add_url_rule("/git/<owner>/<name>/<path:path>", "git", self.git, methods=["GET", "POST"])

    @property
    def writes(self):
        return [route for route in self.requests if route in WRITES]

    def get_app(self):
        return shapes.app()

    def convert_manifest(self, code):
        if code != MANIFEST_CODE:
            abort(404)
        secret = {"client_id": "Iv1.0", "client_secret": "x", "webhook_secret": SECRET, "pem": pem(self._key)}
        return shapes.app() | secret, 201

    def create_token(self):
        token = secrets.token_hex()
        self.tokens[token] = request.json["permissions"]
        return {"token": token, "expires_at": shapes.stamp(time.time() + self.token_seconds)}, 201

    def list_installations(self):
        return paged([INSTALLATION_ID], shapes.installation)

    def list_deliveries(self):
        return paged(self.sent_events()[::-1], shapes.delivery, by="cursor")

    def get_delivery(self, delivery_id):
        [event] = [event for event in self.log if event.id == delivery_id]
        nothing = {"headers": None, "payload": None}
        return shapes.delivery(event) | {"request": nothing | {"payload": event.payload}, "response": nothing}

    def get_installation(self, repository):
        return shapes.installation() if repository not in self.without_app else abort(404)

    def get_repository(self, repository):
        return self.shape_of(repository)

    def list_repositories(self):
        names = [name for name in self.repository_ids if name not in self.without_app]
        listed, link = paged(names, self.shape_of)
        return {"total_count": len(names), "repositories": listed}, link

    def get_file(self, repository, path):
        if path != ".github/compile-triage.yml" or repository not in self.configs:
            abort(404)
        content = self.configs[repository].encode()
        return shapes.file(path, base64.encodebytes(content).decode(), len(content))

    def git(self, owner, name, path):
        """git's smart HTTP, served by git itself. As on GitHub, a token is the password."""
        if not (request.authorization and request.authorization.password in self.tokens):
            abort(401)
        folder = self.clones.get(f"{owner}/{name}") or abort(404)
        variables = {
            "GIT_PROJECT_ROOT": str(folder),
            "GIT_HTTP_EXPORT_ALL": "1",
            "GIT_PROTOCOL": request.headers.get("Git-Protocol", ""),
            "PATH_INFO": f"/.git/{path}",
        }
        for key in ("REQUEST_METHOD", "QUERY_STRING", "CONTENT_TYPE", "HTTP_CONTENT_ENCODING"):
            variables[key] = request.environ.get(key, "")
        served = subprocess.run(
            ["git", "http-backend"], input=request.get_data(), env=os.environ | variables, capture_output=True
        )
        headers, _, body = served.stdout.partition(b"\r\n\r\n")
        return body, dict(line.split(": ", 1) for line in headers.decode().splitlines())

    def get_permission(self, repository, login):
        return shapes.permission(login, self.roles.get(login, "read"))

    def list_issues(self, repository):
        labels = set(filter(None, request.args.get("labels", "").split(",")))
        state = request.args.get("state", "open")
        found = [
            each
            for each in self._issues_of(repository)
            if state in ("all", each.state) and labels <= {*each.labels}
        ]
        return paged(found[::-1], self.get_issue)

    def create_issue(self, repository):
        return self.get_issue(
            self.open_issue(self._body(), request.json["title"], APP_LOGIN, repository)
        ), 201

    def get_issue(self, issue):
        return shapes.issue(self.address, issue) | {
            "closed_by": issue.closed_by and shapes.user(issue.closed_by)
        }

    def edit_issue(self, issue):
        if (state := request.json["state"]) != issue.state:
            self.change(issue, "closed" if state == "closed" else "reopened", APP_LOGIN, state=state)
        return self.get_issue(issue)

    def list_events(self, issue):
        return paged(issue.history, lambda entry: shapes.issue_event(*entry))

    def list_comments(self, issue):
        listed = [comment for comment in issue.comments if comment.id not in self.unlisted]
        return paged(listed, lambda comment: shapes.comment(self.address, issue, comment))

    def create_comment(self, issue):
        credential = request.headers["Authorization"].partition(" ")[2]
        if issue.is_pull_request and self.tokens[credential].get("pull_requests") != "write":
            refuse(403, "Resource not accessible by integration")
        marker = self._body().splitlines()[-1]
        self.doubled += any(
            post.author == APP_LOGIN and post.body.endswith(marker) for post in issue.comments
        )
        if issue.locked:
            refuse(403, "Unable to create comment because issue is locked.")
        return shapes.comment(self.address, issue, self.say(issue, self._body(), APP_LOGIN)), 201

    def get_comment(self, issue, comment):
        return shapes.comment(self.address, issue, comment)

    def edit_comment(self, issue, comment):
        self.reword(issue, comment, self._body(), APP_LOGIN)
        return shapes.comment(self.address, issue, comment)

    def delete_comment(self, issue, comment):
        self.unsay(issue, comment, APP_LOGIN)
        return "", 204

    def react(self, issue, comment):
        status = 200 if request.json["content"] in comment.reactions else 201
        comment.reactions.add(request.json["content"])
        return shapes.reaction(request.json["content"]), status

    def add_labels(self, issue):
        for name in request.json["labels"]:
            self.label(issue, name, APP_LOGIN)
        return [shapes.label(name) for name in issue.labels]

    def remove_label(self, issue, label):
        if label not in issue.labels:
            refuse(404, "Label does not exist")
        self.unlabel(issue, label, APP_LOGIN)
        return [shapes.label(name) for name in issue.labels]

    def _body(self):
        return request.json["body"] if 0 < len(request.json["body"]) <= 65536 else abort(422)

    def _issues_of(self, repository):
        return [
            issue for issue in self.issues.values() if issue.repository == repository and not issue.deleted
        ]

    def _resolving(self, view):
        @wraps(view)
        def resolved(owner=None, name=None, **rest):
            with self.lock:
                return view(*self._resolve(f"{owner}/{name}", rest), **rest) if owner else view(**rest)

        return resolved

    def _resolve(self, asked, rest):
        """The repository, issue or comment that the path names."""
        repository = next(
            (name for name in [*self.repository_ids, *self.renamed] if name.lower() == asked.lower()), None
        )
        if repository in self.renamed:
            self._redirect(asked, self.renamed[repository])
        # A token reads what is public, with or without the App.
        if repository is None or repository in self.without_app & self.private:
            abort(404)
        if repository in self.without_app and request.method != "GET":
            refuse(403, "Resource not accessible by integration")
        if comment_id := rest.pop("comment_id", None):
            posts = [(issue, comment) for issue in self._issues_of(repository) for comment in issue.comments]
            return next((pair for pair in posts if pair[1].id == comment_id), None) or abort(404)
        if "number" not in rest:
            return [repository]
        issue = self.issues.get((repository, rest.pop("number"))) or abort(404)
        if issue.deleted:
            refuse(410, "This issue was deleted")
        if new := issue.moved_to:
            self._redirect(f"{asked}/issues/{issue.number}", f"{new.repository}/issues/{new.number}")
        return [issue]

    def _redirect(self, old, new):
        refuse(301, "Moved Permanently", {"Location": request.url.replace(old, new)})

    def _before(self):
        self.requests.append(request.endpoint)
        credential = request.headers.get("Authorization", "").partition(" ")[2]
        needs = {"contents": "read"} if request.endpoint == "get_file" else {"issues": "write"}
        if request.endpoint in ("convert_manifest", "git"):
            pass
        elif request.path.startswith("/app") or request.endpoint == "get_installation":
            self._check_jwt(credential)
        elif credential not in self.tokens:
            refuse(401, "Bad credentials")
        elif not needs.items() <= self.tokens.get(credential, needs).items():
            refuse(403, "Resource not accessible by integration")
        faults = self.faults_before[request.endpoint]
        return faults.pop(0) if faults else None

    def _after(self, response):
        if request.endpoint == "git":  # it is no part of the REST API
            return response
        path, body = request.environ["RAW_URI"].partition("?")[0], request.get_json(silent=True)
        reply = response.get_json(silent=True)
        self.exchanges.append(
            Exchange(request.method, path, dict(request.args), body, response.status_code, reply)
        )
        if hook := self.hooks.pop(request.endpoint, None):
            hook()
        faults = self.faults_after[request.endpoint]
        return self.app.make_response(faults.pop(0)) if faults else response

    def _check_jwt(self, credential):
        try:
            required = {"require": ["exp", "iat"]}
            jwt.decode(credential, self._key.public_key(), ["RS256"], issuer=APP_ID, options=required)
        except jwt.InvalidTokenError:
            abort(401)
