"""`nox` runs the sessions that CI does. `nox --list` shows the rest."""

import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import nox

sys.path.insert(0, str(Path(__file__).parent / "tools"))
import environments
import guest
import packaging_steps

nox.options.sessions = ["lint", "types", "docs", f"package({environments.VERSIONS[0]})"]
nox.options.sessions += ["tests", "release", "verbs", "hosts"]
nox.options.reuse_existing_virtualenvs = True

RELEASES = ["18abc16"]  # commits whose programs, folders and peers must go on working
TORCH = "torch==2.13.0"
VLLM = "vllm==0.33.0"
ONLY_FOR_GPUS = "PyNv", "apache-tvm", "fastsafe", "flashinfer", "humming", "instantt", "nvidia"
ONLY_FOR_GPUS += "nvtx", "quack", "tilelang", "tokenspeed", "torch"  # among vLLM's requirements
# For the benchmarks. They are installed without their dependencies, which would bring in CUDA.
ENGINES = "nixl-cu12==1.5.2", "mooncake-transfer-engine-non-cuda==0.3.13.post1"
SYSTEM_PYTHON = "/usr/bin/python3"  # the only one that the distribution's pyverbs is built for


@nox.session
def lint(session: nox.Session) -> None:
    """Style, and the rule that imports point down."""
    session.install("ruff", "import-linter")
    session.run("ruff", "check", ".")
    session.run("ruff", "format", "--check", ".")
    session.run("lint-imports", env={"PYTHONPATH": "."}, silent=True)


@nox.session
def types(session: nox.Session) -> None:
    """Strict mypy on the package."""
    dependencies = nox.project.load_toml()["project"]["dependencies"]
    session.install("mypy", "numpy", "trio", *dependencies)
    session.run("mypy")


@nox.session
def tests(session: nox.Session) -> None:
    """The suite, over shm, TCP and a simulated RDMA device."""
    session.env["PYTHONDONTWRITEBYTECODE"] = ""  # only the small part that is imported is compiled
    session.install("--no-compile", "-e", ".[test]", TORCH)
    session.run("pytest", "-q", "-n", "2", "-m", "not device", *session.posargs)


@nox.session(python=False)
@nox.parametrize("kind", [nox.param(kind, id=kind) for kind in environments.KINDS])
def pythons(session: nox.Session, kind: str) -> None:
    """The demo and the suite on other Pythons, compilers and dependencies. It needs micromamba."""
    with environments.installed(session, kind) as python:
        session.run(python, "-m", "aiordma", "demo", external=True)
        left_out = "distilgpt2 or pipeline_example" if "minimum" in kind else "tensors"
        chosen = "-m", "not device", "-k", f"not ({left_out})", *session.posargs
        session.run(python, "-m", "pytest", "-q", "-n", "2", *chosen, external=True)


@nox.session
def docs(session: nox.Session) -> None:
    """Build the site into build/site. A broken link fails it."""
    session.install("mkdocs<2", "mkdocs-material", "mkdocstrings[python]")
    session.run("mkdocs", "build", "--strict", silent=True)


@nox.session
@nox.parametrize("version", [nox.param(each, id=each) for each in environments.VERSIONS])
def package(session: nox.Session, version: str) -> None:
    """Build a source package and a manylinux wheel into dist, and run the demo from each."""
    session.install("auditwheel", "build", "patchelf")
    python = environments.python_of(session, version)
    session.run("python", "-m", "build", "--sdist", silent=True)
    source = max(Path("dist").resolve().glob("*.tar.gz"), key=os.path.getmtime)
    origins = (source, f"git+{Path.cwd().as_uri()}") if version == environments.VERSIONS[0] else ()
    demo = partial(packaging_steps.run_demo, session, python)
    with ThreadPoolExecutor() as beside:
        from_source = [beside.submit(demo, origin, with_compiler=True) for origin in origins]
        demo(packaging_steps.manylinux_wheel(session, python, source), with_compiler=False)
    for each in from_source:
        each.result()


@nox.session(python=environments.VERSIONS[0])
def aarch64(session: nox.Session) -> None:
    """Cross-compile, and run the core's tests under qemu-user. It needs micromamba."""
    with packaging_steps.emulated_aarch64(session) as python:
        session.run(python, "-m", "aiordma", "demo", external=True)
        folders = "base", "protocol", "queues", "remote_memory", "rpc/test_streaming.py"
        chosen = session.posargs or [f"tests/{folder}" for folder in folders]
        options = "-q", "-n", "2", "-m", "not device", "-k", "not (tensors or strict)"
        options += ("--timeout=600",)
        variables = {"AIORDMA_TEST_LOOPS": "asyncio"}
        session.run(python, "-m", "pytest", *options, *chosen, env=variables, external=True)


@nox.session
def vllm(session: nox.Session) -> None:
    """Real vLLM servers on the CPU, in namespaces of their own."""
    session.install("--no-compile", "--no-deps", VLLM)
    listing = "import importlib.metadata as m; print(*m.requires('vllm'), sep='\\n')"
    listed = (session.run("python", "-c", listing, silent=True) or "").splitlines()
    needed = [x for x in listed if "extra ==" not in x and not x.startswith(ONLY_FOR_GPUS)]
    session.install("--no-compile", "-e", ".", TORCH, "pytest", "pytest-timeout", *needed)
    kinds = (f"--include=*.{kind}" for kind in ("json", "safetensors", "txt"))
    session.run("hf", "download", "HuggingFaceTB/SmolLM2-135M-Instruct", *kinds, silent=True)
    contained = "unshare", "-rnpf", "--mount-proc", "--kill-child", "sh", "-c"
    pytest = "pytest -q --timeout=900 --confcutdir=tests/vllm"
    command = f"ip link set lo up; {pytest} {shlex.join(session.posargs or ['tests/vllm'])}"
    variables = {"HF_HUB_OFFLINE": "1", "PYTHONDONTWRITEBYTECODE": ""}
    session.run(*contained, command, env=variables, external=True)


def _has_device() -> bool:
    states = Path("/sys/class/infiniband").glob("*/ports/*/state")
    return any("ACTIVE" in state.read_text() for state in states)


def _system_has_pyverbs() -> bool:
    check = "import sys, pyverbs; assert sys.version_info >= (3, 11)"
    found = shutil.which(SYSTEM_PYTHON)
    return bool(found) and not subprocess.run([SYSTEM_PYTHON, "-c", check], stderr=-3).returncode


BINDINGS = ["pyverbs", "ibverbs"] if _system_has_pyverbs() else ["ibverbs"]
WITH_SYSTEM_PYVERBS = (
    {"python": SYSTEM_PYTHON, "venv_params": ["--system-site-packages"], "venv_backend": "venv"}
    if "pyverbs" in BINDINGS
    else {}
)


def _can_run_verbs(guests: bool = False) -> bool:
    return (_has_device() and not guests) or (not guest.missing_programs() and len(BINDINGS) > 1)


def _stop_for_lack_of_verbs(session: nox.Session) -> None:
    stop = session.error if os.environ.get("CI") else session.skip
    stop(f"no RDMA device and no test VM. To enable: sudo apt-get install {guest.PACKAGES}")


def _prepare_for_verbs(session: nox.Session, *extra: str, guests: bool = False) -> None:
    if not _can_run_verbs(guests):
        _stop_for_lack_of_verbs(session)
    session.install("--no-compile", "-e", ".[test]", *extra)
    # The test VM would compile every module anew on each boot, slowly. pip would do it on one
    # core, and for the libraries' own tests too. A few files are meant for a newer Python.
    session.env["PYTHONDONTWRITEBYTECODE"] = ""
    folders = "aiordma", "benchmarks", Path(session.virtualenv.location, "lib")
    compile_all = "python", "-m", "compileall", "-qq", "-j0", "-x", "/tests/"
    session.run(*compile_all, *folders, success_codes=[0, 1])


def _on_verbs(session: nox.Session, binding: str, command: str, *options: str) -> list[str]:
    """The arguments that run `command` on this machine's device, or else in the test VM."""
    command = f"AIORDMA_VERBS_BINDING={binding} {command}"
    if _has_device():
        return ["sh", "-c", command]
    return [sys.executable, "tools/guest.py", *options, f"AIORDMA_TEST_EMULATED=1 {command}"]


@contextmanager
def _side_by_side(session: nox.Session, commands: dict[str, str]) -> Iterator[None]:
    """Run each binding's command on verbs, all at once and beside the block."""
    variables = os.environ | {"PATH": f"{session.bin}:{os.environ['PATH']}"}
    runs = {
        binding: subprocess.Popen(
            _on_verbs(session, binding, command, "--cores", "1"),
            env=variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        for binding, command in commands.items()
    }
    try:
        yield
    finally:
        for binding, run in runs.items():
            print(f"With {binding}:\n{run.communicate()[0]}", flush=True)
    if any(run.returncode for run in runs.values()):
        session.error("the tests failed on verbs")


def _fewer_loops(binding: str) -> str:
    """The two test VMs share the loops between them."""
    loop, half = ("asyncio", 0) if binding == "pyverbs" else ("trio", 1)
    return "" if _has_device() else f"AIORDMA_TEST_LOOPS={loop},uvloop AIORDMA_TEST_HALF={half}"


@nox.session(**WITH_SYSTEM_PYVERBS)
def verbs(session: nox.Session) -> None:
    """The suite on real verbs, with each binding: on a device, or on Soft-RoCE in a test VM."""
    _prepare_for_verbs(session, TORCH)
    session.run("pytest", "-q", "--collect-only", silent=True)
    session.run("python", "-c", "import aiordma.dask, tests.support.dask_programs")  # compiles them
    command = f"AIORDMA_TEST_ONLY_VERBS=1 python -m pytest -q {shlex.join(session.posargs)}"
    with _side_by_side(session, {name: f"{_fewer_loops(name)} {command}" for name in BINDINGS}):
        session.log(f"running with {' and '.join(BINDINGS)} side by side; a test VM takes minutes")


@nox.session(**WITH_SYSTEM_PYVERBS)
def release(session: nox.Session) -> None:
    """Each release's programs, folders and peers against today's package."""
    if missing := [commit for commit in RELEASES if not environments.in_history(commit)]:
        session.skip(f"the git history here lacks {', '.join(missing)}; use a full clone")
    # Compiled as they are imported, which is a small part of them, before the test VM needs them.
    session.env["PYTHONDONTWRITEBYTECODE"] = ""
    for_examples = "aiohttp", "fastapi", "trustme", "uvicorn", TORCH
    today = "-e", ".[dask,numpy,telemetry]", "pytest", "pytest-timeout"
    session.install("--no-compile", *today, *for_examples)
    folders = [environments.build_release(session, commit) for commit in RELEASES]
    releases = os.pathsep.join(map(str, folders))
    session.env["AIORDMA_TEST_RELEASES"] = releases
    pytest = "python", "-m", "pytest", "-q", "--confcutdir=tests/release", "tests/release"
    session.run(*pytest, "--collect-only", silent=True)
    session.run("python", "-m", "compileall", "-q", "aiordma")
    imports = "import aiordma, ibverbs, numpy.random, structlog, anyio._backends._asyncio"
    session.run("python", "-c", imports)
    on_verbs = shlex.join([*pytest, "-m", "device"])
    on_verbs = f"AIORDMA_TEST_RELEASES={shlex.quote(releases)} {on_verbs}"
    with _side_by_side(session, dict.fromkeys(BINDINGS if _can_run_verbs() else (), on_verbs)):
        session.run(*pytest, "-m", "not device", *session.posargs)
    if not _can_run_verbs():
        session.log("shm and TCP passed; verbs did not run")
        _stop_for_lack_of_verbs(session)


@nox.session(**WITH_SYSTEM_PYVERBS)
def hosts(session: nox.Session) -> None:
    """Two test VMs that lose cards, or have a bad wire; then TCP. `-- long` tries worse wires."""
    _prepare_for_verbs(session, guests=True)
    compiled = "import tests.support.two_cards, tests.support.two_hosts"
    session.run("python", "-c", compiled)
    cards = "AIORDMA_TEST_EMULATED=1 python -m tests.support.two_cards"
    wires = (
        f"AIORDMA_TEST_WIRES={(session.posargs or ['short'])[0]} python -m tests.support.two_hosts"
    )
    near, far = (
        f"export AIORDMA_VERBS_BINDING={name}; {cards} {side} $SELF $PEER && "
        f"AIORDMA_TRANSPORTS=verbs AIORDMA_VERBS_DEVICES=rxe0 {wires} {side} $SELF $PEER eth0"
        for side, name in zip(("near", "far"), BINDINGS, strict=True)
    )
    over_tcp = f"unshare -n env AIORDMA_TRANSPORTS=tcp {wires} namespaces"
    both = "--more-wires", "--second", far, f"{near} && {over_tcp}"
    session.run("python", "tools/guest.py", *both)


@nox.session
def model(session: nox.Session) -> None:
    """Many more random programs than the suite runs."""
    session.install("-e", ".[test]")
    variables = {"AIORDMA_TEST_EXAMPLES": (session.posargs or ["500"])[0]}
    session.run(
        "pytest", "-q", "-n", "2", "tests/promises/test_model.py", "-k", "random", env=variables
    )


@nox.session(**WITH_SYSTEM_PYVERBS)
def soak(session: nox.Session) -> None:
    """Ten minutes of traffic and killed peers on each transport, or the seconds given."""
    _prepare_for_verbs(session)
    command = f"AIORDMA_TEST_SOAK_SECONDS={(session.posargs or ['600'])[0]} python -m pytest -qs"
    command += " tests/promises/test_soak.py -k 'not uvloop and not trio'"
    session.run("sh", "-c", f"{command} -m 'not device'", external=True)
    session.run(*_on_verbs(session, BINDINGS[0], f"{command} -m device"), external=True)


@nox.session
def fuzz(session: nox.Session) -> None:
    """Each parser for ten minutes, with the Cython code under AddressSanitizer. It needs clang."""
    session.install("atheris", "numpy")
    flags = "-fsanitize=address,fuzzer-no-link"
    build = {"CC": "clang", "LDSHARED": "clang -shared", "CFLAGS": flags, "LDFLAGS": flags}
    corpus = Path("build/fuzz").resolve()
    with environments.in_a_copy(session):
        session.install("-e", ".", env=build)
        home = session.run("python", "-c", "import atheris; print(atheris.path())", silent=True)
        variables = {
            "LD_PRELOAD": f"{home.strip()}/asan_with_fuzzer.so",
            "ASAN_OPTIONS": "detect_leaks=0",
            "PYTHONMALLOC": "malloc",
        }
        limits = (
            "-timeout=20",
            "-detect_leaks=0",
            "-len_control=20",
            "-malloc_limit_mb=64",
            f"-artifact_prefix={corpus}/",
        )
        limits += (f"-max_total_time={(session.posargs or ['600'])[0]}",)
        for target in session.posargs[1:] or (
            "handshake",
            "frames",
            "ring",
            "arrays",
            "descriptor",
        ):
            session.run(
                "python", "-m", "tests.fuzz", target, corpus / target, *limits, env=variables
            )


@nox.session(venv_backend="venv")
def pyverbs59(session: nox.Session) -> None:
    """The suite on pyverbs 59, which needs libibverbs of that release. It needs micromamba."""
    rdma_core = Path(session.virtualenv.location, "rdma-core")
    if not rdma_core.exists():
        create = "micromamba", "create", "-qy", "-p", rdma_core, "-c", "conda-forge", "rdma-core=59"
        session.run(*create, external=True)
    session.env["LD_LIBRARY_PATH"] = session.env["LIBRARY_PATH"] = str(rdma_core / "lib")
    session.env["CMAKE_PREFIX_PATH"] = str(rdma_core)
    session.env["CFLAGS"] = "-O0"  # it builds several times sooner
    session.env["CPATH"] = str(rdma_core / "include")
    session.install("cython<3.1", "scikit-build-core", "cmake", "ninja", "setuptools-scm")
    session.install("--no-build-isolation", "pyverbs==59.0")
    _prepare_for_verbs(session)
    session.run("pytest", "-q", "--collect-only", silent=True)
    chosen = shlex.join(["-k", "not tensors and not dask", *session.posargs])
    command = f"{_fewer_loops('pyverbs')} AIORDMA_TEST_ONLY_VERBS=1 python -m pytest -q {chosen}"
    session.run(*_on_verbs(session, "pyverbs", command), external=True)


@nox.session(**WITH_SYSTEM_PYVERBS)
def bench(session: nox.Session) -> None:
    """aiordma beside its peers and floors. Arguments go to `python -m benchmarks`."""

    def titles(*options: str) -> str:
        listing = "python", "-m", "benchmarks", *session.posargs, *options, "--list"
        return session.run(*listing, silent=True, stderr=subprocess.DEVNULL) or ""

    peers = "grpcio", "iceoryx2==0.10.0", "pyzmq", "ucxx-cu12"
    session.install("-e", ".[test]", TORCH, "matplotlib", *peers)
    session.install("--no-deps", *ENGINES)
    if environments.in_history(RELEASES[0]):
        site = environments.build_release(session, RELEASES[0]) / "site"
        session.env["AIORDMA_BENCH_RELEASE"] = str(site)
    else:
        session.warn(f"the git history here lacks {RELEASES[0]}, so nothing is compared with it")
    command = f"python -m benchmarks {shlex.join(session.posargs)}"
    if subprocess.run("unshare -rn ip link set lo up", shell=True).returncode == 0:
        if "pipeline" in titles():
            fetch = "from benchmarks.stages import fetch_model; fetch_model()"
            session.run("python", "-c", fetch, success_codes=[0, 1])  # the rest can do without it
        isolated = f"ip link set lo up; HF_HUB_OFFLINE=1 {command}"
        session.run("unshare", "-rn", "sh", "-c", isolated, external=True)
    else:
        session.run("sh", "-c", command, external=True)
    if not titles("--verbs"):
        return
    _prepare_for_verbs(session)
    for binding in BINDINGS:
        session.log(f"with {binding}")
        on_verbs = _on_verbs(session, binding, f"{command} --verbs", "--timeout", "3600")
        session.run(*on_verbs, external=True)
