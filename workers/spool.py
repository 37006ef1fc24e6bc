"""The broker when there is no Redis: kombu's folder of messages, made safe for several processes."""

import time
import uuid
from pathlib import Path
from typing import Any

from kombu.transport import filesystem
from kombu.utils.json import dumps


class SpoolChannel(filesystem.Channel):  # type: ignore[misc]
    # Fanout keeps a table in a file, which a second process can find empty. Our queues need none.
    supports_fanout = False

    def _put(self, queue: str, payload: object, **_: Any) -> None:
        # kombu writes in place, and a worker that takes the file before it is whole dies of it.
        draft = Path(self.data_folder_out) / f"{time.time_ns()}_{uuid.uuid4()}"
        draft.write_text(dumps(payload))
        draft.rename(f"{draft}.{queue}.msg")


class Transport(filesystem.Transport):  # type: ignore[misc]
    Channel = SpoolChannel
    polling_interval = 0.2
