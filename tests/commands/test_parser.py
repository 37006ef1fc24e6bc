import pytest
from hypothesis import given
from hypothesis import strategies as st

from bot.commands.command import (
    BisectCommand,
    Command,
    DeviceCommand,
    FollowUpCommand,
    ParseMistake,
    RunCommand,
    TryCommand,
    TryPullRequestCommand,
    VersionsCommand,
)
from bot.commands.parser import MAX_COMMANDS, parse_comment
from bot.commands.table import TABLE, USAGE, load_command
from workers.schema.follow_up import PullRequest
from workers.schema.triage import Override, TryRequest

SCRIPT = "import torch\n\nprint(torch.compile(lambda x: x * 3)(torch.ones(2)))\n"
TWO_RELEASES = VersionsCommand(versions={"torch": ["2.5.1", "2.6.0"]})
MATCHER_OFF = {"torch._inductor.config.pattern_matcher": False}


def pull(repository):
    return TryPullRequestCommand(pull_request=PullRequest(repository=repository, number=123))


def trying(**override):
    return TryCommand(attempt=TryRequest(override=Override(**override)))


@pytest.mark.parametrize(
    ("text", "command"),
    [
        ("/triage run", RunCommand()),
        ("  /TRIAGE \t Run  \r\n", RunCommand()),
        ("/triage\u00a0run", RunCommand()),
        ("/ triage run.", RunCommand()),
        ("/triagerun", RunCommand()),
        ("/triage: run!", RunCommand()),
        ("Thanks, that helps.\r\n/triage run\r\nLet's see.", RunCommand()),
        ("> it fails\n\n/triage run", RunCommand()),
        ("- /triage run", RunCommand()),
        ("**/triage run**", RunCommand()),
        ("/triage-run", RunCommand()),
        ("/triage try with dynamic=False", trying(arguments={"dynamic": False})),
        ("/triage run\n/triage run", RunCommand()),
        ("/triage versions torch=2.5.1,2.6.0", TWO_RELEASES),
        ("/triage Versions Torch == 2.5.1, v2.6.0+cu124", TWO_RELEASES),
        ("/triage versions `torch=2.5.1,2.6.0`", TWO_RELEASES),
        (
            "/triage versions torch=2.6.0, peft=0.9",
            VersionsCommand(versions={"torch": ["2.6.0"], "peft": ["0.9"]}),
        ),
        ("/triage versions default", VersionsCommand(versions={})),
        ("/triage bisect Diffusers", BisectCommand(package="diffusers")),
        ("/triage device CUDA", DeviceCommand(device="cuda")),
        ("/triage device = cpu", DeviceCommand(device="cpu")),
        ("/triage try dynamic=False", trying(arguments={"dynamic": False})),
        ("/triage try `backend = 'aot_eager'`", trying(arguments={"backend": "aot_eager"})),
        ("/triage try mode=\u201cmax-autotune\u201d", trying(arguments={"mode": "max-autotune"})),
        ("/triage try torch._inductor.config.pattern_matcher = False", trying(settings=MATCHER_OFF)),
        (
            "/triage try inductor.pattern_matcher=false, fullgraph=TRUE",
            trying(settings=MATCHER_OFF, arguments={"fullgraph": True}),
        ),
        (
            "/triage try torch._dynamo.config._limit_=64",
            trying(settings={"torch._dynamo.config._limit_": 64}),
        ),
        ("/triage minimise", FollowUpCommand(verb="minimise")),
        ("/triage Minimize", FollowUpCommand(verb="minimise")),
        ("/triage commit", FollowUpCommand(verb="commit")),
        ("/triage upstream", FollowUpCommand(verb="upstream")),
        ("/triage try #123", pull(None)),
        ("/triage try#123", pull(None)),
        ("/triage try 123.", pull(None)),
        ("/triage try PR #123", pull(None)),
        ("/triage try diffusers#123", pull("diffusers")),
        ("/triage try Acme/models#123", pull("acme/models")),
        ("/triage try https://github.com/Acme/models/pull/123/files", pull("acme/models")),
        ("/triage try <https://github.com/Acme/models/pull/123>", pull("acme/models")),
        ("/triage cancel", Command(verb="cancel")),
        ("/triage retract", Command(verb="retract")),
        ("/triage mute", Command(verb="mute")),
        ("/triage help", Command(verb="help")),
        ("/triage", Command(verb="help")),
    ],
)
def test_a_command_as_people_type_it(text, command):
    assert parse_comment(text) == [command]
    assert load_command(command.model_dump(mode="json")) == command


@pytest.mark.parametrize(
    "text",
    [
        "> /triage run",
        "> a quote that goes on\n/triage run",
        "- > /triage run",
        "`/triage run`",
        "`a span\n/triage run\nover lines`",
        "```\n/triage run\n```",
        "~~~text\n/triage run",
        "    /triage run",
        "<!--\n/triage run\n-->",
        "<pre>\n\n/triage run\n\n</pre>",
        "<blockquote>\n\n/triage run\n\n</blockquote>",
        "<code>/triage run</code>",
        "You could write /triage run here.",
        "/triage/models/run.py: no such file",
        "@someone `/triage run`",
        "@someone try /triage run",
        "/triage-bot run",
        "/rebase",
        "/triaged",
    ],
)
def test_what_is_not_said_to_us(text):
    assert parse_comment(text) == []


@pytest.mark.parametrize(
    ("text", "nearest"),
    [
        ("/triage try #12 #13", "try #12"),
        ("/triage try #12 dynamic=False", "try #12"),
        ("/triage try #0", "try #123"),
        ("/triage minimse", "minimise"),
        ("/triage reduce", "minimise"),
        ("/triage bisect commits", "commit"),
        ("/triage commit diffusers", "commit"),
        ("/triage rnu", "run"),
        ("/traige run", "run"),
        ("/triage rerun", "run"),
        ("/triage run please", "run"),
        ("/triage run on cuda", "device cuda"),
        ("/triage run torch=2.6.0", "versions torch=2.6.0"),
        ("/triage run with dynamic=False", "try dynamic=false"),
        ("/triage bisect torch 2.4.1 2.6.0", "versions torch=2.4.1,2.6.0"),
        ("/triage try capture_scalar_outputs=True", "try torch._dynamo.config.capture_scalar_outputs=True"),
        ("@triage-app /triage mute", "mute"),
        ("/triage stop", "cancel"),
        ("/triage zzz", "help"),
        ("/triage version torch=2.5.1", "versions torch=2.5.1"),
        ("/triage versions 2.4.1 2.7.1", "versions torch=2.4.1,2.7.1"),
        ("/triage versions diffusers 0.32.2", "versions diffusers=0.32.2"),
        ("/triage versions torch>=2.5", "versions torch=2.5"),
        ("/triage versions pytorch=2.5.1", "versions torch=2.5.1"),
        ("/triage versions", "versions torch=2.5.1,2.6.0"),
        ("/triage bisect difusers", "bisect diffusers"),
        ("/triage bisekt difusers", "bisect diffusers"),
        ("/triage device gpu", "device cuda"),
        ("/triage device cpus", "device cpu"),
        ("/triage try", "try dynamic=False"),
        ("/triage try dynamc=true", "try dynamic=True"),
        ("/triage try eager", "try backend=eager"),
        ("/triage try backend=aot-eager", "try backend=aot_eager"),
        ("/triage try dynamo.verbose=maybe", "try torch._dynamo.config.verbose=False"),
        ("/triage try os.sep=1", "try torch._inductor.config.pattern_matcher=False"),
        ("/triage try " + "x" * 2000, "help"),
        ("\n".join(f"/triage versions torch=2.{n}" for n in range(MAX_COMMANDS + 1)), "help"),
    ],
    ids=lambda text: text[:40],
)
def test_a_mistake_is_shown_the_nearest_valid_command(text, nearest):
    [mistake] = parse_comment(text)
    assert mistake.nearest == nearest
    assert not isinstance(parse_comment(f"/triage {nearest}")[0], ParseMistake)


@pytest.mark.parametrize("verb", TABLE, ids=lambda verb: verb.name)
def test_every_example_in_the_help_parses_and_can_be_stored(verb):
    assert verb.help
    for example in verb.help:
        [command] = parse_comment(f"/triage {example}")
        assert (command.verb, type(command)) == (verb.name, verb.model)
        assert load_command(command.model_dump(mode="json")) == command
        for alias in verb.aliases:
            assert parse_comment(f"/triage {example.replace(verb.name, alias, 1)}") == [command]


def test_no_word_belongs_to_two_verbs():
    words = [word for verb in TABLE for word in (verb.name, *verb.aliases, *verb.synonyms)]
    assert len(words) == len(set(words))


def test_run_and_try_take_the_comments_own_script():
    run, attempt = parse_comment(f"/triage run\n/triage try\n```python\n{SCRIPT}```")
    assert run.own.snippet.strip() == attempt.attempt.script.strip() == SCRIPT.strip()


@pytest.mark.parametrize(
    "block",
    ["```\nRuntimeError: it broke\n```", "> ```python\n> import torch\n> f = torch.compile(g)\n> ```"],
)
def test_a_log_or_a_quoted_script_is_not_the_comments_own(block):
    assert parse_comment(f"/triage run\n\n{block}") == [RunCommand()]


def test_try_names_what_a_fragment_lacks():
    [mistake] = parse_comment(
        "/triage try\n```python\nimport torch\nprint(torch.compile(my_model)(my_input))\n```"
    )
    assert "my_model" in mistake.problem


WORDS = ["/triage", *" ".join(USAGE).split(), "=", ",", "`", "\n", ">", "@someone", "torch.", "\0", "İ"]


@given(st.lists(st.sampled_from(WORDS) | st.text(max_size=5), max_size=8))
def test_no_text_breaks_the_parser_or_leaves_a_mistakes_code(words):
    for parsed in parse_comment("/triage " + " ".join(words)):
        if isinstance(parsed, ParseMistake):
            assert "@" not in "".join(parsed.problem.split("`")[::2])


def test_a_package_off_the_allow_list_is_named():
    (mistake,) = parse_comment("/triage versions troch=2.6.0")
    assert "`troch` is not a package that the bot installs" in mistake.model_dump_json()
