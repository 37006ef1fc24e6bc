"""Reading a repository's configuration anew. It is one request, and saves listening to every push."""

import logging

from sqlalchemy import select, update
from sqlalchemy.orm import Session

from bot.github.repository import RemoteRepository
from bot.repository_config import PATH, ConfigError, RepositoryConfig, parse_config
from bot.store.columns import after, now
from bot.store.duplicates import withdraw_mentions
from bot.store.issues import request_publishing
from bot.store.tables import IssueRow, RepositoryRow
from bot.tasks.context import GitHubContext

# GitHub answers 404 for much else than a deleted file, so one that holds the bot back must stay away so long.
MISSING_TICKS = 30

log = logging.getLogger(__name__)


def refresh_config(
    context: GitHubContext, repository: RepositoryRow, remote: RemoteRepository
) -> RepositoryConfig:
    """The last good one. `repository` is brought up to date, with any mistake, in the database too."""
    content = remote.read_file(PATH)
    stored = repository.config, repository.config_mistake, repository.config_missing_since
    good, mistake, missing_since = None, None, None
    if content is not None:
        try:
            good = parse_config(content).model_dump(mode="json", exclude_defaults=True)
        except ConfigError as error:
            good, mistake = repository.config, str(error)
    elif not _may_be_deleted(context, repository, remote):
        log.warning("%s: %s is not found, and stays in force for now", repository.name, PATH)
        good, mistake, missing_since = repository.config, repository.config_mistake, stored[2] or now()
    config = RepositoryConfig.model_validate(good or {})
    if (good, mistake, missing_since) != stored:
        if mistake:
            log.warning("%s: the bot is quiet, as %s has a mistake: %r", repository.name, PATH, mistake)
        with context.database.begin() as session:
            values = {"config": good, "config_mistake": mistake, "config_missing_since": missing_since}
            session.execute(update(RepositoryRow).filter_by(id=repository.id).values(values))
            if repository.config_mistake and not mistake:
                _resume(session, repository)
            if config.shadow or mistake:
                withdraw_mentions(session, repository)
        repository.config, repository.config_mistake = good, mistake
        repository.config_missing_since = missing_since
    return config


def _may_be_deleted(context: GitHubContext, repository: RepositoryRow, remote: RemoteRepository) -> bool:
    if not (repository.config_mistake or RepositoryConfig.model_validate(repository.config or {}).holds_back):
        return True
    since = repository.config_missing_since
    if since is None or since > after(-MISSING_TICKS * context.settings.retry_seconds):
        return False
    return repository.github_id in (None, remote.describe().id)  # which raises if all of it is out of sight


def _resume(session: Session, repository: RepositoryRow) -> None:
    """What the mistake held back is decided by the mended file."""
    for issue_id in session.scalars(
        select(IssueRow.id).filter_by(repository_id=repository.id, state="held")
    ).all():
        request_publishing(session, issue_id)
    session.execute(
        update(IssueRow).filter_by(repository_id=repository.id, deferred=True).values(reread_at=None)
    )
