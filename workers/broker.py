"""Sets up Celery for the bot and its runners. Messages carry only ids, and no results are stored.

The broker is Redis if one is configured, and otherwise a folder of message files in the home.
"""

import logging
import os
import time
import uuid
import warnings
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, urlencode

from celery import Celery
from celery.exceptions import SecurityWarning
from kombu import Connection
from kombu.exceptions import OperationalError
from kombu.transport import filesystem
from kombu.utils.json import dumps
from pydantic import RedisDsn
from redis import RedisError

from workers.link import LinkSettings

log = logging.getLogger(__name__)

WAKE = "wake"  # the task that tells a runner to ask the bot for a job
CONTROL_QUEUE = "control"
REDIS_OPTIONS = {
    # Without time-outs, a frozen Redis would block a sender for ever.
    "socket_timeout": 5,
    "socket_connect_timeout": 5,
    # If Redis is down during an acknowledgement, the worker never takes another message. We don't need
    # redelivery, so acknowledgements are off.
    "ack_emulation": False,
}
PROBE_SECONDS = 2
# By default kombu doesn't check the certificate, and redis before 6 doesn't check the host name.
TLS_CHECKS = {"ssl_cert_reqs": "required", "ssl_check_hostname": "true"}


def runner_queue(device: str) -> str:
    return f"runner-{device}"


def create_celery(settings: LinkSettings) -> Celery:
    celery = Celery("compile-triage", set_as_current=False)
    celery.conf.update(
        accept_content=["json"],
        task_default_queue=CONTROL_QUEUE,
        task_ignore_result=True,
        broker_connection_retry_on_startup=True,
        broker_connection_max_retries=None,
        worker_prefetch_multiplier=1,
        # Otherwise anyone with access to the broker could command the workers.
        worker_enable_remote_control=False,
        # This affects none of our tasks, but if it is unset, each lost connection logs a page of advice.
        worker_cancel_long_running_tasks_on_connection_loss=True,
        worker_hijack_root_logger=False,
        worker_redirect_stdouts=False,
    )
    if settings.broker_url:
        celery.conf.update(
            broker_url=_with_tls_checks(settings.broker_url), broker_transport_options=REDIS_OPTIONS
        )
    else:
        spool = str(settings.private_folder("spool"))
        celery.conf.update(
            broker_url="filesystem://localhost",
            broker_transport="workers.broker:Transport",
            broker_transport_options={"data_folder_in": spool, "data_folder_out": spool},
        )
    return celery


def broker_answers(settings: LinkSettings) -> bool:
    if not settings.broker_url:
        return os.access(settings.home.expanduser() / "spool", os.W_OK)
    options = {"socket_timeout": PROBE_SECONDS, "socket_connect_timeout": PROBE_SECONDS}
    try:
        with Connection(_with_tls_checks(settings.broker_url), transport_options=options) as connection:
            connection.ensure_connection(max_retries=0)
    except (OperationalError, RedisError) as error:
        log.error("the broker doesn't answer: %s", error)
        return False
    return True


def queue_length(celery: Celery, queue: str) -> int:
    with celery.connection_for_read() as connection:
        connection.ensure_connection(max_retries=0)
        try:
            return int(connection.default_channel.queue_declare(queue).message_count)
        except RedisError as error:
            raise OperationalError(str(error)) from error


def consume(celery: Celery, queue: str) -> int:
    """Run the queue's tasks one at a time in this process until a signal arrives. Return the exit status."""
    # Celery warns against root, which is safe here: messages are JSON, and scripts run as another user.
    warnings.simplefilter("ignore", SecurityWarning)
    worker = celery.Worker(
        hostname=f"{queue}@%h",
        queues=[queue],
        pool="solo",
        concurrency=1,
        quiet=True,
        without_gossip=True,
        without_mingle=True,
        without_heartbeat=True,
    )
    worker.start()
    return int(worker.exitcode or 0)


def _with_tls_checks(url: RedisDsn) -> str:
    """Add TLS_CHECKS to a rediss URL. kombu ignores separate TLS options if the URL has any `ssl_` option."""
    if url.scheme != "rediss":
        return str(url)
    options = TLS_CHECKS | dict(parse_qsl(url.query or ""))
    return f"{str(url).partition('?')[0]}?{urlencode(options)}"


class SpoolChannel(filesystem.Channel):  # type: ignore[misc]
    """kombu's filesystem channel, made safe for use by several processes."""

    # Fanout rewrites a table in a file, which another process can find empty. We don't use it.
    supports_fanout = False

    def _put(self, queue: str, payload: object, **_: Any) -> None:
        # kombu writes in place, and a worker crashes if it takes a half-written file.
        draft = Path(self.data_folder_out) / f"{time.time_ns()}_{uuid.uuid4()}"
        draft.write_text(dumps(payload))
        draft.rename(f"{draft}.{queue}.msg")


class Transport(filesystem.Transport):  # type: ignore[misc]
    Channel = SpoolChannel
    polling_interval = 0.2
