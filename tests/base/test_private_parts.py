"""The private parts of other libraries that aiordma relies on. A test fails if one changes."""

import asyncio
import sys
from types import SimpleNamespace

import anyio
import pytest

from aiordma._base.guard import Guard


def guard_and_its_questions(*, is_trio):
    questions = []
    driver = SimpleNamespace(
        identity=None, is_trio=is_trio, running_loop=lambda: questions.append(1)
    )
    return Guard(driver), questions


@pytest.mark.anyio
async def test_cpythons_context_ver_changes_with_each_step_of_a_task_and_only_then():
    guard, questions = guard_and_its_questions(is_trio=True)  # which rules out the other shortcut
    for step in (1, 2, 3):
        guard.check_thread()
        guard.check_thread()
        assert len(questions) == step
        await anyio.lowlevel.checkpoint()


@pytest.mark.skipif(sys.version_info >= (3, 12), reason="the public way is cheap from 3.12")
def test_asyncio_names_its_run_in_the_threads_dict():
    guard, questions = guard_and_its_questions(is_trio=False)

    async def steps():
        for _ in range(3):
            guard.check_thread()
            await asyncio.sleep(0)

    with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
        runner.run(steps())
    assert len(questions) == 1
    guard.check_thread()
    assert len(questions) == 2
