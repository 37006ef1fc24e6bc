from workers.execution import doctor


def test_a_runner_without_git_is_warned(monkeypatch, tmp_path):
    assert doctor._git()[0] == "ok"
    monkeypatch.setenv("PATH", str(tmp_path))
    state, detail = doctor._git()
    assert (state, detail.endswith("install git")) == ("warn", True)
