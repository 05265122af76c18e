"""The model checker spin, on the shm ring's wake-up protocol, and the model's likeness to it."""

import re
import shutil
import subprocess

import pytest

from ..support.programs import ROOT

MODEL = ROOT / "tests/spin/ring.pml"
SOURCE = ROOT / "aiordma/_transports/shm/ring.pyx"

# What each writes for a step on the shared words. A word's name goes in place of {}.
IN_SOURCE = {
    r"\bload\([\w.]+\.(\w+)\)": "load {}",
    r"\bstore\([\w.]+\.(\w+),": "store {}",
    r"\bswap\([\w.]+\.(\w+),": "swap {}",
    r"\bfence\(\)": "fence",
    r"\breset_wakeup\(": "reset the eventfd",
    r"\bsignal_wakeup\(self.own": "wake itself",
    r"\bsignal_wakeup\(self.peer": "wake the peer",
}
IN_MODEL = {
    r"\b(written|read)\b": "load {}",
    r"\bnew_(\w+) =": "store {}",
    r"_FENCE\(": "fence",
    r"reader_wakeup_fd = false": "reset the eventfd",
    r"reader_wakeup_fd = true": "wake itself",
    r"\bwake\((\w+),": "load {0}, swap {0}, wake the peer",
}


def steps(code, patterns):
    found = sorted(
        (match.start(), step.format(*match.groups()))
        for pattern, step in patterns.items()
        for match in re.finditer(pattern, code)
    )
    return ", ".join(step for _, step in found).split(", ")


def method_with_its_callees(name):
    """`put` is left out: it publishes a long frame in steps, each as `try_send` does the last."""
    body = re.search(
        rf"(?ms)^    c?p?def [\w ]*\b{name}\(self.*?:$(.*?)^ {{0,4}}\w", SOURCE.read_text()
    )
    calls = r"self\.(fits|publish|fall_asleep|poll)\("
    return re.sub(calls, lambda call: method_with_its_callees(call[1]), body[1])


@pytest.mark.parametrize(("process", "method"), [("writer", "try_send"), ("reader", "woken")])
def test_the_model_takes_the_steps_of_the_source(process, method):
    body = re.search(rf"(?ms)^active proctype {process}\(\) {{(.*?)^}}", MODEL.read_text())[1]
    assert steps(body, IN_MODEL) == steps(method_with_its_callees(method), IN_SOURCE)
    assert steps(body, IN_MODEL).count("fence") == 2


def test_the_source_has_the_orderings_that_the_model_assumes():
    orderings = dict(re.findall(r"#define (\w+)\(.*__ATOMIC_(\w+)", SOURCE.read_text()))
    assert orderings == {
        "load": "ACQUIRE",
        "store": "RELEASE",
        "swap": "ACQ_REL",
        "fence": "SEQ_CST",
    }


@pytest.mark.skipif(not shutil.which("spin"), reason="needs spin")
@pytest.mark.parametrize("omitted_fence", range(5))
def test_no_wake_up_is_lost_unless_a_fence_is_left_out(omitted_fence, tmp_path):
    script = f"spin -DOMIT={omitted_fence} -a {MODEL} && gcc -O1 -DSAFETY -o pan pan.c && ./pan"
    report = subprocess.check_output(script, shell=True, cwd=tmp_path, text=True)
    if omitted_fence:
        assert "invalid end state" in report and "errors: 1" in report
    else:
        assert "errors: 0" in report and "too small" not in report
        assert "Search not completed" not in report
