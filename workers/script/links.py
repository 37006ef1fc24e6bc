"""Fetches a script that an issue only links to: a gist, or an attachment on GitHub.

Only the link's path is used. The request always goes to the operator's GitHub, and carries no credential.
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

from workers.script.editing import MAX_CHARACTERS, parses, with_embedded_files
from workers.settings import Settings

log = logging.getLogger(__name__)

MOST_BYTES = 2 * 10**6  # for one download, and for all that is unpacked from it
MOST_FILES = 50
MOST_SCRIPTS = 2
DOWNLOAD_SECONDS = 30
CHUNK_BYTES = 1 << 14
# A line that imports something: `import torch`.
IMPORTS = re.compile(r"^(?:import|from) \w", re.MULTILINE)
# A sign that a file uses the compiler: `torch.compile`, `torch._dynamo`.
COMPILES = re.compile(r"\bcompile|_dynamo|_inductor|\bexport\b")


class LinkedScriptSettings(Settings):
    follow_links: bool = True
    github_url: str = Field("https://api.github.com", pattern=r"^https?://\S+$")


class UnusableLinkError(Exception):
    """The linked file can't be downloaded or read, or is too large."""


class GistFile(BaseModel):
    content: str = ""


class Gist(BaseModel):
    files: dict[str, GistFile]


def linked_scripts(link: str, settings: LinkedScriptSettings) -> list[str]:
    """Fetch the scripts at a link, the likeliest reproducer first, each with its other files embedded."""
    if not settings.follow_links:
        return []
    try:
        files = _fetch_text_files(link, settings.github_url.rstrip("/"))
    except UnusableLinkError as error:
        log.warning("No script is taken from %s: %s", link, error)
        return []
    names = [name for name, text in files.items() if IMPORTS.search(text) and parses(text)]

    def rank(name: str) -> tuple[bool, bool]:
        """Sort entry points before imported modules, and then files that compile before the rest."""
        importing = re.compile(rf"^(?:import|from) {re.escape(PurePosixPath(name).stem)}\b", re.MULTILINE)
        is_imported = any(importing.search(files[other]) for other in names if other != name)
        return is_imported, not COMPILES.search(files[name])

    scripts = [
        with_embedded_files(files[name], {other: text for other, text in files.items() if other != name})[0]
        for name in sorted(names, key=rank)[:MOST_SCRIPTS]
    ]
    return [script for script in scripts if len(script) <= MAX_CHARACTERS and parses(script)]


def _fetch_text_files(link: str, api: str) -> Mapping[str, str]:
    """Download a gist, a zip or a single file, and return its text files by name."""
    host, _, path = link.partition("/")
    if host == "gist.github.com":
        try:
            gist = Gist.model_validate_json(_download(f"{api}/gists/{path}"))
        except ValidationError:
            raise UnusableLinkError("the response is not a gist") from None
        contents = {name: file.content.encode(errors="replace") for name, file in gist.files.items()}
    else:
        address = urlsplit(api)
        data = _download(f"{address.scheme}://{address.netloc.removeprefix('api.')}/{path}")
        contents = _unpacked(data) if path.lower().endswith(".zip") else {PurePosixPath(path).name: data}
    texts = {name: data.decode("utf-8-sig", errors="replace") for name, data in contents.items()}
    kept = [name for name, text in texts.items() if len(text) <= MAX_CHARACTERS and "\ufffd" not in text]
    return {name: texts[name].replace("\r\n", "\n") for name in kept[:MOST_FILES]}


def _unpacked(data: bytes) -> dict[str, bytes]:
    """Return a zip's small files by base name. Nothing is written to disk."""
    contents, bytes_left = {}, MOST_BYTES
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            for entry in archive.infolist()[:MOST_FILES]:
                # Only with these two methods does zipfile unpack no more bytes than we ask for.
                is_bounded = entry.compress_type in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
                if is_bounded and 0 < entry.file_size <= min(bytes_left, MAX_CHARACTERS):
                    with archive.open(entry) as file:
                        contents[PurePosixPath(entry.filename).name] = file.read(entry.file_size)
                    bytes_left -= entry.file_size
    except (zipfile.BadZipFile, zlib.error, RuntimeError, ValueError, EOFError) as error:
        raise UnusableLinkError(f"the archive can't be unpacked: {error}") from None
    return contents


def _download(url: str) -> bytes:
    data, deadline = bytearray(), time.monotonic() + DOWNLOAD_SECONDS
    try:
        with requests.Session() as session:
            session.trust_env = False  # or requests would send a password from ~/.netrc
            session.proxies = requests.utils.get_environ_proxies(url)
            with session.get(url, stream=True, timeout=DOWNLOAD_SECONDS) as response:
                response.raise_for_status()
                for chunk in response.iter_content(CHUNK_BYTES):
                    data += chunk
                    if len(data) > MOST_BYTES or time.monotonic() > deadline:
                        raise UnusableLinkError(
                            f"the download exceeds {MOST_BYTES:,} bytes or {DOWNLOAD_SECONDS} s"
                        )
    except requests.RequestException as error:
        raise UnusableLinkError(str(error)) from None
    return bytes(data)
