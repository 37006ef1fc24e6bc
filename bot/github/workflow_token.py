"""Signs in with the token that GitHub Actions gives to a workflow."""

from github import Auth, Github

from bot.github.repository import RemoteRepository

WORKFLOW_LOGIN = "github-actions[bot]"


def workflow_repository(api_url: str, token: str, name: str) -> RemoteRepository:
    client = Github(
        auth=Auth.Token(token),
        base_url=api_url.rstrip("/"),
        retry=None,  # PyGithub's retry repeats a POST that GitHub may have carried out
        lazy=True,
        seconds_between_requests=None,
        seconds_between_writes=None,
    )
    return RemoteRepository(client, name, lambda: WORKFLOW_LOGIN)
