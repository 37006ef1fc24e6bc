import subprocess
import sys


def test_the_entry_point_imports_no_heavy_library():
    code = "import sys, bot.cli.main; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "typer" in loaded
    assert not {"libcst", "sqlalchemy", "celery", "flask", "github"} & set(loaded)
