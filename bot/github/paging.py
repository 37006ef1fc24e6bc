"""GitHub's lists as plain JSON. PyGithub's objects would ask again for each item's raw data."""

from collections.abc import Iterator
from typing import Any

from github.Requester import Requester
from requests.utils import parse_header_links

PAGE_SIZE = 100


def pages(
    requester: Requester, url: str, query: dict[str, str] | None = None, within: str | None = None
) -> Iterator[Any]:
    """`within` is the key of the list, where each page is an object."""
    headers, page = requester.requestJsonAndCheck("GET", url, {"per_page": PAGE_SIZE, **(query or {})})
    while True:
        yield from page[within] if within else page
        following = [link for link in parse_header_links(headers.get("link", "")) if link["rel"] == "next"]
        if not following:
            return
        headers, page = requester.requestJsonAndCheck("GET", following[0]["url"])
