import subprocess

import pytest

from repro_templates.harness.warming import keep_built_probes


@pytest.fixture
def build(tmp_path, monkeypatch):
    """Builds a source with g++ as Inductor does, and returns whether the compiler really ran."""
    commands, check_output = [], subprocess.check_output
    monkeypatch.setattr(
        subprocess, "check_output", lambda command: commands.append(command) or check_output(command)
    )
    keep_built_probes()

    def build(function, *flags):
        source, count = tmp_path / f"{function}.cpp", len(commands)
        source.write_text(f'extern "C" int {function}() {{ return WIDTH; }}')
        subprocess.check_output(["g++", str(source), "-shared", *flags, "-o", str(tmp_path / "built.so")])
        return len(commands) > count, (tmp_path / "built.so").read_bytes()

    return build


def test_a_probe_is_built_once_for_each_instruction_set(build):
    ran, wide = build("__avx_chk_kernel", "-DWIDTH=512")
    ran_too, narrow = build("__avx_chk_kernel", "-DWIDTH=256")
    assert ran and ran_too and wide != narrow
    assert build("__avx_chk_kernel", "-DWIDTH=512") == (False, wide)


def test_a_kernel_is_always_built(build):
    assert [build("kernel", "-DWIDTH=1")[0] for _ in range(2)] == [True, True]
