import subprocess
import sys

import psutil
import pytest

from workers.sandbox.supervision import memory_of

MB = 10**6
FORKS = """
import os, sys
shared = b"x" * 50_000_000
os.fork(), os.fork()
own = b"y" * 50_000_000
os.write(1, b".")
sys.stdin.read()
"""


@pytest.fixture(scope="module")
def four_processes():
    with subprocess.Popen(
        [sys.executable, "-c", FORKS], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as root:
        root.stdout.read(4)
        yield psutil.Process(root.pid)


def test_shared_pages_count_once(four_processes):
    assert 250 * MB < memory_of(four_processes) < 300 * MB


def test_a_limit_that_only_the_processes_together_pass_is_seen(four_processes):
    assert memory_of(four_processes, exact_from=200 * MB) > 250 * MB


def test_far_below_the_limit_the_largest_process_stands_for_all(four_processes):
    assert 100 * MB < memory_of(four_processes, exact_from=2000 * MB) < 150 * MB
