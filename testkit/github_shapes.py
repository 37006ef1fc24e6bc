"""GitHub's JSON objects, each with the fields that its schema requires."""

from datetime import UTC, datetime

APP_ID = "4711"
APP_SLUG = "triage-app"
APP_LOGIN = f"{APP_SLUG}[bot]"
INSTALLATION_ID = 99
LONG_AGO = "2020-01-01T00:00:00Z"
SITE = "https://github.example"


def stamp(seconds):
    return f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%dT%H:%M:%SZ}"


def links(base, names):
    return {"url": base, **{f"{name}_url": f"{base}/{name}" for name in names.split()}}


def identity(number):
    return {"id": number, "node_id": f"node{number}"}


def user(login):
    if login is None:
        return None
    names = """avatar events followers following gists html organizations received_events repos starred
        subscriptions"""
    kind = "Bot" if login.endswith("[bot]") else "User"
    about = {"login": login, "type": kind, "gravatar_id": "", "site_admin": False}
    return identity(1) | links(f"{SITE}/users/{login.removesuffix('[bot]')}", names) | about


def app():
    about = {"slug": APP_SLUG, "name": APP_SLUG, "description": "", "owner": user("acme")}
    times = {"created_at": LONG_AGO, "updated_at": LONG_AGO}
    addresses = {"external_url": SITE, "html_url": f"{SITE}/apps/{APP_SLUG}"}
    return identity(int(APP_ID)) | about | times | addresses | {"permissions": {}, "events": []}


def installation(number=INSTALLATION_ID):
    return {
        **links(SITE, "access_tokens html repositories"),
        **dict.fromkeys(["single_file_name", "suspended_by", "suspended_at"]),
        "id": number,
        "app_id": int(APP_ID),
        "app_slug": APP_SLUG,
        "account": None,
        "target_id": 1,
        "target_type": "Organization",
        "repository_selection": "all",
        "permissions": {},
        "events": [],
        "created_at": LONG_AGO,
        "updated_at": LONG_AGO,
    }


def repository(api, name, private, github_id):
    names = """archive assignees blobs branches clone collaborators comments commits compare contents
        contributors deployments downloads events forks git git_commits git_refs git_tags hooks html
        issue_comment issue_events issues keys labels languages merges milestones notifications pulls releases
        ssh stargazers statuses subscribers subscription svn tags teams trees"""
    counts = """forks forks_count network_count open_issues open_issues_count size stargazers_count
        subscribers_count watchers watchers_count"""
    flags = "archived disabled fork has_discussions has_downloads has_pages has_projects has_wiki"
    owner, _, short = name.partition("/")
    return {
        **identity(github_id),
        **links(f"{api}/repos/{name}", names),
        **dict.fromkeys(counts.split(), 0),
        **dict.fromkeys(flags.split(), False),
        **dict.fromkeys(["description", "homepage", "language", "license", "mirror_url"]),
        **dict.fromkeys(["created_at", "pushed_at", "updated_at"], LONG_AGO),
        "clone_url": f"{api}/git/{name}",
        "topics": [],
        "visibility": "private" if private else "public",
        "name": short,
        "full_name": name,
        "owner": user(owner),
        "private": private,
        "default_branch": "main",
        "has_issues": True,
    }


def label(name):
    about = {"name": name, "color": "ededed", "default": False, "url": f"{SITE}/labels/3"}
    return identity(3) | about | dict.fromkeys(["description", "archived_at", "archived_by"])


def post(written):
    """What an issue and a comment share."""
    counts = dict.fromkeys(
        ["total_count", "+1", "-1", "confused", "eyes", "heart", "hooray", "laugh", "rocket"], 0
    )
    return {
        **identity(written.id),
        "body": written.body,
        "user": user(written.author),
        "author_association": "NONE",
        "created_at": stamp(written.created_at),
        "updated_at": stamp(written.updated_at),
        "reactions": {"url": SITE, **counts},
        "performed_via_github_app": None,
    }


def issue(api, shown):
    repository_url = f"{api}/repos/{shown.repository}"
    return {
        **post(shown),
        **links(f"{repository_url}/issues/{shown.number}", "comments events html labels"),
        **dict.fromkeys(["active_lock_reason", "assignee", "closed_at", "milestone"]),
        "repository_url": repository_url,
        "number": shown.number,
        "title": shown.title,
        "assignees": [],
        "state": shown.state,
        "locked": shown.locked,
        "comments": len(shown.comments),
        "labels": [label(name) for name in shown.labels],
        **({"pull_request": links(SITE, "diff html patch")} if shown.is_pull_request else {}),
    }


def comment(api, on, shown):
    issues = f"{api}/repos/{on.repository}/issues"
    return (
        post(shown) | links(f"{issues}/comments/{shown.id}", "html") | {"issue_url": f"{issues}/{on.number}"}
    )


def reaction(content):
    return identity(4) | {"user": user(APP_LOGIN), "content": content, "created_at": LONG_AGO}


def issue_event(action, actor, name):
    nothing = dict.fromkeys(["commit_id", "commit_url", "performed_via_github_app"])
    about = {"event": action, "actor": user(actor)}
    if name:
        about["label"] = {"name": name, "color": "ededed"}
    return identity(5) | nothing | about | {"url": SITE, "created_at": LONG_AGO}


def permission(login, role):
    base = {"triage": "read", "maintain": "write", "custom": "read"}.get(role, role)
    flags = {"pull": True, "triage": role != "read", "push": base != "read", "admin": role == "admin"}
    return {
        "permission": base,
        "role_name": role,
        "user": user(login) | {"role_name": role, "permissions": flags},
    }


def file(path, encoded, size):
    about = {"type": "file", "name": path.rpartition("/")[2], "path": path, "sha": "0" * 40, "size": size}
    addresses = links(SITE, "git html download") | {"_links": dict.fromkeys(["git", "html", "self"], SITE)}
    return about | addresses | {"encoding": "base64", "content": encoded}


def delivery(event):
    return {
        "id": event.id,
        "guid": event.guid,
        "event": event.name,
        "action": event.payload["action"],
        "delivered_at": stamp(event.at),
        "redelivery": False,
        "duration": 0.1,
        **(
            {"status": "OK", "status_code": 202}
            if event.arrived
            else {"status": "timed out", "status_code": 0}
        ),
        "installation_id": INSTALLATION_ID,
        "repository_id": 2,
    }
