"""Each file of samples/ is an issue, headed by what must be read from it, as docs/development.md says."""

import tomllib
from functools import reduce
from pathlib import Path

import pytest

from bot.reading.reader import read_issue
from bot.sources import load_issue

SAMPLES = sorted((Path(__file__).parent / "samples").glob("*.txt"))
SAVED_AS = {
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "byte-order mark": lambda text: "\ufeff" + text,
    "leading blank lines": lambda text: "\n \n" + text,
    "trailing spaces": lambda text: text.replace("\n", " \t\n"),
    "no final newline": lambda text: text.rstrip("\n"),
}


def split(sample):
    _, header, text = sample.read_text(encoding="utf-8").split("+++\n", 2)
    return tomllib.loads(header), text


def read(text, folder):
    path = folder / "issue.md"
    path.write_bytes(text.encode())
    return read_issue(load_issue(str(path))).model_dump(mode="json")


@pytest.mark.parametrize("sample", SAMPLES, ids=lambda path: path.stem)
def test_reading(sample, tmp_path):
    expected, text = split(sample)
    assert expected
    report = read(text, tmp_path)

    for part in expected.pop("snippet_has", []):
        assert part in report["snippet"]
    for part in expected.pop("snippet_lacks", []):
        assert part not in report["snippet"]
    for path in expected.pop("absent", []):
        assert reduce(dict.get, path.split("."), report) is None
    for group in ("environment", "failure"):
        values = expected.pop(group, {})
        assert {key: (report[group] or {}).get(key) for key in values} == values
    assert {key: report[key] for key in expected} == expected


@pytest.mark.parametrize("way", SAVED_AS)
def test_how_a_file_was_saved_makes_no_difference(way, tmp_path):
    for sample in SAMPLES:
        text = split(sample)[1]
        assert read(SAVED_AS[way](text), tmp_path) == read(text, tmp_path), sample.name
