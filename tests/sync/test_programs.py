"""Signals, forks and exits, each in an interpreter of its own."""

import os
import subprocess
import sys

import pytest


@pytest.fixture
def run(transport):
    def run(*arguments):
        ran = subprocess.run(
            [sys.executable, "-m", "tests.support.blocking_programs", *arguments],
            env=os.environ | {"AIORDMA_TRANSPORTS": transport},
            capture_output=True,
            text=True,
            timeout=200,
        )
        assert (ran.returncode, ran.stdout + ran.stderr) == (0, "")

    return run


@pytest.mark.transports("shm", "tcp")
@pytest.mark.parametrize("role", ["send", "recv"])
def test_ctrl_c_at_any_moment_loses_and_doubles_nothing(run, role):
    run("ctrl_c", role)


@pytest.mark.transports("shm", "tcp")
def test_a_send_that_ctrl_c_is_too_late_to_stop_returns_before_it_is_raised(run):
    run("ctrl_c_as_a_send_ends")


@pytest.mark.transports("shm", "tcp")
def test_exit_is_quiet_with_everything_open(run):
    run("exits_with_everything_open")


@pytest.mark.transports("shm", "tcp", "verbs")
def test_a_forked_child_starts_afresh(run):
    run("forks")


@pytest.mark.transports("shm")
def test_loaders_of_tensors_are_served_while_the_parent_computes(run):
    run("trains")


@pytest.mark.transports("tcp")
def test_a_fork_waits_for_the_loop_to_finish_an_import(run):
    run("forks_while_the_loop_imports")


@pytest.mark.parametrize("patched_first", [True, False])
def test_gevent_is_refused_by_name(patched_first):
    steps = ["from aiordma import sync", "from gevent import monkey; monkey.patch_all()"]
    script = "\n".join([*(steps[::-1] if patched_first else steps), "sync.listen(port=0)"])
    ran = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, timeout=100
    )
    assert "RuntimeError: aiordma.sync needs real threads and sockets, which gevent" in ran.stderr
