import pytest

from bot.commands.parser import parse_comment
from bot.commands.state import AcceptedCommand, apply_commands
from bot.commands.table import MAX_TRIES
from workers.schema.triage import Matrix

BASE = Matrix(python="3.11", versions={"torch": ["2.4.1", "2.5.1"], "diffusers": ["0.32.2"]})


def after(*lines, by_maintainer=True):
    commands = [command for line in lines for command in parse_comment(f"/triage {line}")]
    return [AcceptedCommand(command, "someone", by_maintainer) for command in commands]


@pytest.mark.parametrize(
    ("lines", "changes"),
    [
        (["device cuda", "run"], {"device": "cuda"}),
        (
            ["versions torch=2.7.1", "versions torch=2.6.0"],
            {"versions": BASE.versions | {"torch": ["2.6.0"]}},
        ),
        (["bisect diffusers"], {"vary": "diffusers", "versions": {"torch": ["2.4.1", "2.5.1"]}}),
        (["bisect diffusers", "versions diffusers=0.32.2"], {}),
        (["bisect peft", "versions torch=2.6.0", "versions default"], {}),
    ],
)
def test_the_matrix_after_commands(lines, changes):
    assert apply_commands(after(*lines)).matrix(BASE) == BASE.model_copy(update=changes)


@pytest.mark.parametrize(("verb", "author_lifts_it"), [("cancel", True), ("mute", False), ("retract", False)])
def test_who_can_start_the_bot_again(verb, author_lifts_it):
    assert apply_commands(after(verb, "help")).halted
    assert not apply_commands(after(verb, "device cpu")).halted
    assert apply_commands(after(verb) + after("run", by_maintainer=False)).halted != author_lifts_it


def test_the_newest_attempts_are_kept_until_a_plain_run():
    tries = after(*(f"try dynamo.limit={number}" for number in [*range(MAX_TRIES + 1), 3]))
    kept = [
        value for attempt in apply_commands(tries).attempts for value in attempt.override.settings.values()
    ]
    assert kept == [1, 2, 4, 5, 3]
    assert apply_commands(tries + after("run")).attempts == ()
