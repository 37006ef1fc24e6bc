import tomllib

from typer.testing import CliRunner

from bot.cli.main import app


def test_version_is_that_of_the_package(pytestconfig):
    project = tomllib.loads((pytestconfig.rootpath / "pyproject.toml").read_text())["project"]
    result = CliRunner().invoke(app, ["--version"])
    assert (result.exit_code, result.stdout) == (0, f"compile-triage {project['version']}\n")
