"""The manual agrees with the tree: its links and paths lead somewhere, and it names all that users type."""

import importlib
import re
from functools import cache
from pathlib import Path

import pytest
from markdown_it import MarkdownIt
from typer.main import get_command

from bot.cli.main import app
from bot.commands.table import USAGE
from bot.repository_config import RepositoryConfig
from workers.settings import Settings

ROOT = Path(__file__).parents[1]
MANUAL = sorted((ROOT / "docs").glob("*.md"))
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *MANUAL]
SOURCES = [path for package in ("bot", "workers") for path in sorted((ROOT / package).rglob("*.py"))]
SOURCE_PATH = re.compile(
    r"(?<![\w/.-])(?:bot|workers|repro_templates|tests|testkit|benchmarks|scripts|deploy|examples|docs)/[\w./*@-]*"
)

every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


@cache
def tokens_in(page):
    blocks = MarkdownIt().enable("table").parse(page.read_text())
    return [token for block in blocks for token in (block, *(block.children or ()))]


def code_in(*pages):
    """Each code span, and each line of a code block."""
    code = [token for page in pages for token in tokens_in(page) if token.type in ("code_inline", "fence")]
    return [line for token in code for line in token.content.splitlines()]


def links_in(page):
    targets = [token.attrGet("href") or token.attrGet("src") for token in tokens_in(page)]
    return [target for target in targets if target and "://" not in target]


def anchors_in(page):
    """The ids that GitHub gives to the page's headings."""
    tokens = tokens_in(page)
    headings = [tokens[at + 1].content for at, token in enumerate(tokens) if token.type == "heading_open"]
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def commands_in(group):
    for name, command in group.commands.items():
        if hasattr(command, "commands"):
            yield from (f"{name} {inner}" for inner in commands_in(command))
        else:
            yield name


def settings_in(model):
    return set(model.model_fields).union(*map(settings_in, model.__subclasses__()))


def is_shown(command):
    pattern = re.compile(rf"(^|compile-triage ){re.escape(command)}( |$)")
    return any(map(pattern.search, code_in(*MANUAL)))


@every_page
def test_links_lead_to_a_file_and_a_heading(page):
    for link in links_in(page):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors_in(target), link


@every_page
def test_paths_exist(page):
    code = "\n".join(code_in(page))
    paths = [path.replace("NAME", "*") for path in SOURCE_PATH.findall(code)]
    paths += [f"benchmarks/{module}*" for module in re.findall(r"-m benchmarks\.(\w+)", code)]
    assert [path for path in paths if not any(ROOT.glob(path))] == []


def test_the_readme_lists_every_page():
    assert set(MANUAL) <= {ROOT / link for link in links_in(ROOT / "README.md")}


def test_pages_that_the_source_names_exist():
    named = {name for source in SOURCES for name in re.findall(r"\bdocs/[\w-]+\.md", source.read_text())}
    assert {ROOT / name for name in named} <= set(MANUAL)


def test_every_setting_is_listed():
    for source in SOURCES:
        if re.search(r"^class .*Settings\b.*\):", source.read_text(), re.MULTILINE):
            importlib.import_module(".".join(source.relative_to(ROOT).with_suffix("").parts))
    names = {name.upper() for name in settings_in(Settings)}
    assert {"OWNERS", "TRIAL_SECONDS", "HUB_URL", "VERSIONS"} <= names
    assert names - set(code_in(ROOT / "docs/settings.md")) == set()


def test_every_command_is_shown():
    assert [command for command in commands_in(get_command(app)) if not is_shown(command)] == []


def test_every_slash_command_is_shown():
    assert [usage for usage in USAGE if not is_shown(f"/triage {usage}")] == []


def test_every_key_of_a_repositorys_configuration_is_listed():
    assert set(RepositoryConfig.model_fields) - set(code_in(ROOT / "docs/maintainers.md")) == set()
