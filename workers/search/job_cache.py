"""Holds what the trials of one job pass on to each other, for as long as the job runs."""

import threading
from collections.abc import Mapping

MOST_BYTES = 128 << 20


class JobCache:
    """Texts by a key and a name. They come from the sandbox, and are only ever handed back to it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._entries: dict[str, dict[str, str]] = {}
        self._room = MOST_BYTES

    def get(self, key: str) -> dict[str, str]:
        with self._lock:
            return dict(self._entries.get(key, {}))

    def add(self, key: str, texts: Mapping[str, str]) -> None:
        """Keep the texts whose names are new, as far as there is room."""
        with self._lock:
            entries = self._entries.setdefault(key, {})
            for name, text in texts.items():
                if name not in entries and len(name) + len(text) <= self._room:
                    entries[name] = text
                    self._room -= len(name) + len(text)
