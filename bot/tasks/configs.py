"""Reading a repository's configuration anew. It is one request, and saves listening to every push."""

import logging
import re

from sqlalchemy import update

from bot.github.repository import RemoteRepository
from bot.repository_config import PATH, ConfigError, RepositoryConfig, parse_config
from bot.store.tables import RepositoryRow
from bot.tasks.context import Context

ASKS_FOR_SHADOW = re.compile(
    rb"^(?:\xef\xbb\xbf)? *shadow(?:[ _-]?mode)? *[:=] *['\"]?(true|yes|on)\b",
    re.IGNORECASE | re.MULTILINE,
)

log = logging.getLogger(__name__)


def refresh_config(context: Context, repository: RepositoryRow, remote: RemoteRepository) -> RepositoryConfig:
    """The configuration in force. `repository` is brought up to date, in the database too."""
    content = remote.read_file(PATH)
    good, mistake = None, None
    try:
        if content is not None:
            good = parse_config(content).model_dump(mode="json", exclude_defaults=True)
    except ConfigError as error:
        good, mistake = repository.config, str(error)
    if (good, mistake) != (repository.config, repository.config_mistake):
        if mistake:
            log.warning("%s: %s: %r", repository.name, PATH, mistake)
        repository.config, repository.config_mistake = good, mistake
        with context.database.begin() as session:
            session.execute(
                update(RepositoryRow).filter_by(id=repository.id).values(config=good, config_mistake=mistake)
            )
    # A slip must not make a bot speak that was meant to keep silent.
    silence = {"shadow": True} if mistake and content and ASKS_FOR_SHADOW.search(content) else {}
    return RepositoryConfig.model_validate((good or {}) | silence)
