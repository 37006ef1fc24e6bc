"""Fetches the script that an issue only links to: a gist, or an attachment on GitHub.

A link gives a path alone. The host is the operator's GitHub, and no request carries a credential.
"""

import io
import logging
import re
import time
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import PurePosixPath
from urllib.parse import urlsplit

import requests
from pydantic import BaseModel, Field, ValidationError

from workers.script.editing import MAX_CHARACTERS, parses
from workers.script.variants import with_files
from workers.settings import Settings

log = logging.getLogger(__name__)

MOST_BYTES = 2 * 10**6  # of one answer, and of all that is unpacked from it
MOST_FILES, MOST_SCRIPTS = 50, 2
SECONDS = 30
CHUNK_BYTES = 1 << 14
IMPORTS = re.compile(r"^(?:import|from) \w", re.MULTILINE)
COMPILES = re.compile(r"\bcompile|_dynamo|_inductor|\bexport\b")


class LinkedScriptSettings(Settings):
    follow_links: bool = True
    github_url: str = Field("https://api.github.com", pattern=r"^https?://\S+$")


class UnusableLinkError(Exception):
    """What is behind the link can't be had, or is too large."""


class GistFile(BaseModel):
    content: str = ""


class Gist(BaseModel):
    files: dict[str, GistFile]


def linked_scripts(link: str, settings: LinkedScriptSettings) -> list[str]:
    """Return the scripts behind a `ScriptLink`, the likeliest first, each with the files that it needs."""
    if not settings.follow_links:
        return []
    try:
        files = _files_behind(link, settings.github_url.rstrip("/"))
    except UnusableLinkError as error:
        log.warning("No script is taken from %s: %s", link, error)
        return []
    names = [name for name, text in files.items() if IMPORTS.search(text) and parses(text)]

    def rank(name: str) -> tuple[bool, bool]:
        importing = re.compile(rf"^(?:import|from) {re.escape(PurePosixPath(name).stem)}\b", re.MULTILINE)
        is_imported = any(importing.search(files[other]) for other in names if other != name)
        return is_imported, not COMPILES.search(files[name])

    scripts = [
        with_files(files[name], {other: text for other, text in files.items() if other != name})[0]
        for name in sorted(names, key=rank)[:MOST_SCRIPTS]
    ]
    return [script for script in scripts if len(script) <= MAX_CHARACTERS and parses(script)]


def _files_behind(link: str, api: str) -> Mapping[str, str]:
    host, _, path = link.partition("/")
    if host == "gist.github.com":
        try:
            gist = Gist.model_validate_json(_download(f"{api}/gists/{path}"))
        except ValidationError:
            raise UnusableLinkError("the answer is no gist") from None
        contents = {name: file.content.encode(errors="replace") for name, file in gist.files.items()}
    else:
        address = urlsplit(api)
        data = _download(f"{address.scheme}://{address.netloc.removeprefix('api.')}/{path}")
        contents = _unpacked(data) if path.lower().endswith(".zip") else {PurePosixPath(path).name: data}
    texts = {name: data.decode("utf-8-sig", errors="replace") for name, data in contents.items()}
    kept = [name for name, text in texts.items() if len(text) <= MAX_CHARACTERS and "\ufffd" not in text]
    return {name: texts[name].replace("\r\n", "\n") for name in kept[:MOST_FILES]}


def _unpacked(data: bytes) -> dict[str, bytes]:
    """Return the small files by their bare names. Nothing is written to disk."""
    contents, room = {}, MOST_BYTES
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            for entry in archive.infolist()[:MOST_FILES]:
                # Only these two methods unpack no more than is asked for.
                is_bounded = entry.compress_type in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
                if is_bounded and 0 < entry.file_size <= min(room, MAX_CHARACTERS):
                    with archive.open(entry) as file:
                        contents[PurePosixPath(entry.filename).name] = file.read(entry.file_size)
                    room -= entry.file_size
    except (zipfile.BadZipFile, zlib.error, RuntimeError, ValueError, EOFError) as error:
        raise UnusableLinkError(f"the archive can't be unpacked: {error}") from None
    return contents


def _download(url: str) -> bytes:
    data, deadline = bytearray(), time.monotonic() + SECONDS
    try:
        with requests.Session() as session:
            session.trust_env = False  # or requests would send a password from ~/.netrc
            session.proxies = requests.utils.get_environ_proxies(url)
            with session.get(url, stream=True, timeout=SECONDS) as response:
                response.raise_for_status()
                for chunk in response.iter_content(CHUNK_BYTES):
                    data += chunk
                    if len(data) > MOST_BYTES or time.monotonic() > deadline:
                        raise UnusableLinkError(f"it takes over {MOST_BYTES:,} bytes or {SECONDS} s")
    except requests.RequestException as error:
        raise UnusableLinkError(str(error)) from None
    return bytes(data)
