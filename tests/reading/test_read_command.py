import json
import subprocess
import sys
from pathlib import Path

from bot.reading.text import LIMIT_BYTES

ROOT = Path(__file__).parents[2]
ISSUE = (
    "sum fails\n\ntorch 2.4.1\n```python\ntorch.compile(torch.sum)(torch.ones(1))\n```\nKeyError: \x07'a'\n"
)


def run(*arguments, text=None):
    command = [sys.executable, "-X", "importtime", "-c", "from bot.cli.main import main; main()", "read"]
    done = subprocess.run([*command, *arguments], input=text, capture_output=True, text=True, cwd=ROOT)
    lines = done.stderr.splitlines()
    done.modules = {line.rpartition("|")[2].strip() for line in lines if line.startswith("import time:")}
    done.messages = [line for line in lines if not line.startswith("import time:")]
    return done


def test_json_has_the_fixed_keys_and_needs_no_server_library():
    done = run("-", "--json", text=ISSUE)
    report = json.loads(done.stdout)
    assert (report["is_compile"], report["labels"][0]) == (True, "compile")
    assert (report["environment"]["torch"], report["environment"]["python"]) == ("2.4.1", None)
    assert report["failure"]["type"] == "KeyError"
    assert report["snippet"].startswith("import torch\n")
    assert "pyflakes" in done.modules
    assert not done.modules & {"celery", "flask", "sqlalchemy", "github", "requests", "workers.hub"}


def test_summary_shows_the_repairs_and_no_control_characters():
    summary = run("-", text=ISSUE).stdout
    assert "Added the missing import: import torch" in summary
    assert "KeyError: ?'a'" in summary


def test_an_oversize_issue_is_refused_in_one_line():
    done = run("-", "--json", text="t\n" + "x" * LIMIT_BYTES)
    assert (done.returncode, done.stdout, len(done.messages)) == (2, "", 1)
    assert "2 MB" in done.messages[0]


def test_an_oversize_line_gets_an_error_record(tmp_path):
    path = tmp_path / "issues.jsonl"
    issues = [{"title": "t", "body": "x" * LIMIT_BYTES}, {"title": "torch.compile fails"}]
    path.write_text("".join(json.dumps(issue) + "\n" for issue in issues))
    done = run(str(path), "--json")
    refused, read = map(json.loads, done.stdout.splitlines())
    assert (done.returncode, refused["line"], read["is_compile"]) == (0, 1, True)
    assert "2 MB" in refused["error"]
