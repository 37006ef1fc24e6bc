"""Parses and validates a repository's `.github/compile-triage.yml`."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal, get_args

import yaml
from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version
from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from bot.commands.arguments import nearest
from bot.writing.labels import PROFILES, ProfileName
from workers.environments.packages import ALLOWED
from workers.schema.follow_up import Step
from workers.schema.triage import Device, Matrix, Project

PATH = ".github/compile-triage.yml"
MAX_BYTES = 16 * 1024
DEEPEST = 4  # levels of nesting
NOTHING = ("", "~", "null")  # the ways to write a null in YAML
USUAL_STEPS: list[Step] = ["duplicates", "cause", "suspects", "commit"]
# The keys of `labels`: each fact about an issue that can be given a label.
FACTS = sorted({fact for profile in PROFILES.values() for fact in profile})


class ConfigError(Exception):
    def __init__(self, line: int, problem: str) -> None:
        super().__init__(f"line {line}: {problem}")


def _unknown(name: str, choices: Sequence[str]) -> str:
    meant = nearest(name, choices)
    return f"unknown; did you mean {meant}?" if meant else f"not one of {', '.join(choices)}"


def _one_of(name: str, choices: Sequence[str]) -> str:
    if name not in choices:
        raise ValueError(_unknown(name, choices))
    return name


def _label(name: str) -> str:
    return "" if name in (*NOTHING, "false") else name


def _split_words(value: object) -> object:
    return value.replace(",", " ").split() if isinstance(value, str) else value


def _split_lines(value: object) -> object:
    """Split a string into one entry per line, since an entry may contain spaces and commas."""
    return [line for line in value.splitlines() if line.strip()] if isinstance(value, str) else value


def _requirement(text: str) -> str:
    try:
        requirement = Requirement(text)
    except InvalidRequirement:
        raise ValueError("not a requirement, such as numpy<2") from None
    if requirement.url:
        raise ValueError("packages come from the index, and not from an address")
    return text


def _step(name: object) -> str:
    return _one_of(str(name).lower().replace("minimize", "minimise"), get_args(Step))


Lowered = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)
Fact = Annotated[str, AfterValidator(lambda name: _one_of(name.lower(), FACTS))]
Label = Annotated[str, Field(max_length=50), AfterValidator(_label)]  # GitHub's limit
Package = Annotated[str, AfterValidator(lambda name: _one_of(canonicalize_name(name), ALLOWED))]
Release = Annotated[str, AfterValidator(lambda version: Version(version).public)]
Releases = Annotated[list[Release], Field(min_length=1), BeforeValidator(_split_words)]
FollowUpStep = Annotated[Step, BeforeValidator(_step)]
Entry = Annotated[str, Field(min_length=1, max_length=1000)]
VariableName = Annotated[str, Field(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")]
Python = Literal["3.8", "3.9", "3.10", "3.11", "3.12", "3.13", "3.14", "3.15"]


class RepositoryConfig(BaseModel):
    """A repository's configuration. The operator's settings supply a missing profile or matrix."""

    model_config = ConfigDict(frozen=True, extra="forbid", str_strip_whitespace=True)

    profile: Annotated[ProfileName | None, Lowered] = None
    labels: dict[Fact, Label] = {}
    versions: dict[Package, Releases] = {}
    python: Python | None = None
    device: Annotated[Device | None, Lowered] = None
    unasked: Annotated[Literal["everyone", "maintainers", "nobody"], Lowered] = "everyone"
    shadow: bool = False
    close_fixed_after_days: Annotated[int, Field(ge=1, le=3650)] | None = None
    follow_ups: Annotated[list[FollowUpStep], BeforeValidator(_split_words)] = USUAL_STEPS
    watch: Annotated[list[Entry], BeforeValidator(_split_lines)] = []
    test_extras: Annotated[list[str], BeforeValidator(_split_words)] = []
    test_requirements: Annotated[
        list[Annotated[str, AfterValidator(_requirement)]], BeforeValidator(_split_lines)
    ] = []
    test_variables: dict[VariableName, str] = {}

    @property
    def restricts_posting(self) -> bool:
        """Whether this configuration makes the bot post less than it would by default."""
        return self.shadow or self.unasked != "everyone"

    def matrix(self, base: Matrix) -> Matrix:
        return Matrix(
            device=self.device or base.device,
            python=self.python or base.python,
            versions=base.versions | self.versions,
        )

    def project(self, repository: str) -> Project:
        """Return the Project for the default branch, with the packages and variables that its tests need."""
        return Project(
            repository=repository,
            extras=self.test_extras,
            requirements=self.test_requirements,
            variables=self.test_variables,
        )

    def label_names(self, default: ProfileName) -> dict[str, str]:
        """Return the label for each fact: the profile's names, overridden or turned off by `labels`."""
        named = PROFILES[self.profile or default] | self.labels
        return {fact: name for fact, name in named.items() if name}


def parse_config(content: bytes) -> RepositoryConfig:
    """Parse the configuration file. Raise ConfigError, which names the line, if it is invalid."""
    root = _parse_yaml(content)
    if root is None or root.value == "":
        return RepositoryConfig()
    if not isinstance(root, yaml.MappingNode):
        raise ConfigError(root.start_mark.line + 1, "the file must be made of `key: value` lines")
    lines: dict[tuple[str | int, ...], int] = {}
    document = _to_python(root, (), lines)
    # Treat a key with no value as absent. An empty `shadow` or `unasked` is an error, because its writer
    # probably meant to restrict the bot. An unknown key is an error too.
    optional = RepositoryConfig.model_fields.keys() - {"shadow", "unasked"}
    given = {key: value for key, value in document.items() if value not in NOTHING or key not in optional}
    try:
        return RepositoryConfig.model_validate(given)
    except ValidationError as error:
        raise _first_mistake(error, lines) from None


def _parse_yaml(content: bytes) -> yaml.Node | None:
    if len(content) > MAX_BYTES:
        raise ConfigError(1, f"the file is over {MAX_BYTES // 1024} KiB")
    try:
        text = content.decode("utf-8-sig")
        depth = 0
        for event in yaml.parse(text, yaml.BaseLoader):
            if isinstance(event, yaml.CollectionStartEvent):
                depth += 1
            elif isinstance(event, yaml.CollectionEndEvent):
                depth -= 1
            if depth > DEEPEST or isinstance(event, yaml.AliasEvent):  # either can blow up a small file
                problem = "it is nested too deeply" if depth > DEEPEST else "aliases are not supported"
                raise ConfigError(event.start_mark.line + 1 if event.start_mark else 1, problem)
        # BaseLoader keeps every value as text, so that Python 3.10 doesn't become 3.1.
        root: yaml.Node | None = yaml.compose(text, yaml.BaseLoader)
    except UnicodeDecodeError as error:
        raise ConfigError(content.count(b"\n", 0, error.start) + 1, "it is not UTF-8") from None
    except yaml.reader.ReaderError as error:
        raise ConfigError(text.count("\n", 0, error.position) + 1, error.reason) from None
    except yaml.MarkedYAMLError as error:
        # YAML notices an unclosed bracket or quote only later, so report the line where it was opened.
        unclosed = any(word in (error.context or "") for word in ("flow", "quoted", "simple key"))
        mark = error.context_mark if unclosed else error.problem_mark
        line = min(mark.line if mark else 0, text.rstrip().count("\n")) + 1
        raise ConfigError(line, f"not valid YAML: {error.problem}") from None
    return root


def _to_python(node: yaml.Node, path: tuple[str | int, ...], lines: dict[tuple[str | int, ...], int]) -> Any:
    """Convert a YAML node to dicts, lists and strings, and record each part's line number in `lines`."""
    lines.setdefault(path, node.start_mark.line + 1)
    if isinstance(node, yaml.SequenceNode):
        return [_to_python(item, (*path, index), lines) for index, item in enumerate(node.value)]
    if not isinstance(node, yaml.MappingNode):
        return node.value
    mapping = {}
    for key, value in node.value:
        line = key.start_mark.line + 1
        if not isinstance(key, yaml.ScalarNode):
            raise ConfigError(line, "a key must be a word")
        if key.value in mapping:
            raise ConfigError(line, f"{key.value} is given twice")
        lines[*path, key.value] = line
        mapping[key.value] = _to_python(value, (*path, key.value), lines)
    return mapping


def _first_mistake(error: ValidationError, lines: dict[tuple[str | int, ...], int]) -> ConfigError:
    mistakes = []
    for detail in error.errors():
        path = tuple(part for part in detail["loc"] if part != "[key]")
        line = next(lines[path[:length]] for length in range(len(path), -1, -1) if path[:length] in lines)
        problem = detail["msg"].removeprefix("Value error, ")
        if detail["type"] == "bool_parsing":
            problem = "must be true or false"
        if detail["type"] == "extra_forbidden":
            problem = _unknown(str(path[-1]), list(RepositoryConfig.model_fields))
        mistakes.append((line, f"{'.'.join(part for part in path if isinstance(part, str))}: {problem}"))
    return ConfigError(*min(mistakes))
