"""A local GitHub for PyGithub to talk to. It checks the App's JWT, its tokens and their permissions."""

import itertools
import secrets
from collections import defaultdict
from datetime import UTC, datetime, timedelta

import jwt
from flask import Flask, abort, request
from werkzeug.exceptions import HTTPException

APP_ID = "4711"
INSTALLATION_ID = 99
APP_USER = {"login": "triage-app[bot]", "type": "Bot"}
ISSUE = "/repos/<owner>/<name>/issues/<int:number>"


class GitHub:
    def __init__(self, public_key):
        self.comments = defaultdict(list)  # by issue number
        self.labels = defaultdict(list)
        self.tokens = {}  # with their permissions
        self.requests = []  # the name of each route that was asked
        self.faults_before = defaultdict(list)  # by route: answers to give in place of the work
        self.faults_after = defaultdict(list)  # and answers to give once the work is done
        self.hooks = {}  # by route: something that happens once, while the request is under way
        self._public_key = public_key
        self._comment_ids = itertools.count(2**33)  # real ids are past 32 bits
        self.app = Flask(__name__)
        self.app.before_request(self._before)
        self.app.after_request(self._after)
        self.app.register_error_handler(HTTPException, lambda error: ({"message": error.name}, error.code))
        self.app.get("/app")(self.get_app)
        self.app.post(f"/app/installations/{INSTALLATION_ID}/access_tokens")(self.create_token)
        self.app.get(f"{ISSUE}/comments")(self.list_comments)
        self.app.post(f"{ISSUE}/comments")(self.create_comment)
        self.app.patch("/repos/<owner>/<name>/issues/comments/<int:comment_id>")(self.edit_comment)
        self.app.post(f"{ISSUE}/labels")(self.add_labels)

    def add_comment(self, number, user, body):
        comment = {"id": next(self._comment_ids), "user": user, "body": body}
        self.comments[number].append(comment)
        return comment

    def bodies(self, number):
        return [comment["body"] for comment in self.comments[number] if comment["user"] == APP_USER]

    def get_app(self):
        return {"id": int(APP_ID), "slug": APP_USER["login"].removesuffix("[bot]")}

    def create_token(self):
        token = secrets.token_hex()
        self.tokens[token] = request.json["permissions"]
        expires_at = datetime.now(UTC) + timedelta(hours=1)
        return {"token": token, "expires_at": f"{expires_at:%Y-%m-%dT%H:%M:%SZ}"}, 201

    def list_comments(self, owner, name, number):
        page, size = request.args.get("page", 1, int), min(request.args.get("per_page", 30, int), 100)
        comments = self.comments[number][(page - 1) * size : page * size]
        more = len(self.comments[number]) > page * size
        link = {"Link": f'<{request.base_url}?per_page={size}&page={page + 1}>; rel="next"'} if more else {}
        return [self._with_url(comment, owner, name) for comment in comments], link

    def create_comment(self, owner, name, number):
        if not 0 < len(request.json["body"]) <= 65536:
            abort(422)
        return self._with_url(self.add_comment(number, APP_USER, request.json["body"]), owner, name), 201

    def edit_comment(self, owner, name, comment_id):
        [comment] = [each for each in itertools.chain(*self.comments.values()) if each["id"] == comment_id]
        comment["body"] = request.json["body"]
        return self._with_url(comment, owner, name)

    def add_labels(self, owner, name, number):
        if not request.json:
            abort(422)
        self.labels[number] = list(dict.fromkeys(self.labels[number] + request.json))
        return [{"name": label} for label in self.labels[number]]

    def _with_url(self, comment, owner, name):
        return {**comment, "url": f"{request.host_url}repos/{owner}/{name}/issues/comments/{comment['id']}"}

    def _before(self):
        self.requests.append(request.endpoint)
        credential = request.headers.get("Authorization", "").partition(" ")[2]
        if request.path.startswith("/app"):
            self._check_jwt(credential)
        elif credential not in self.tokens:
            abort(401)
        elif self.tokens[credential].get("issues") != "write":
            abort(403)
        faults = self.faults_before[request.endpoint]
        return faults.pop(0) if faults else None

    def _after(self, response):
        if hook := self.hooks.pop(request.endpoint, None):
            hook()
        faults = self.faults_after[request.endpoint]
        return self.app.make_response(faults.pop(0)) if faults else response

    def _check_jwt(self, credential):
        try:
            required = {"require": ["exp", "iat"]}
            jwt.decode(credential, self._public_key, ["RS256"], issuer=APP_ID, options=required)
        except jwt.InvalidTokenError:
            abort(401)
