"""`nox -j3` runs the sessions that CI does, in one environment. `nox --list` shows the rest."""

import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import nox

sys.path.insert(0, str(Path(__file__).parent / "tools"))
import environments
import on_verbs
import packaging_steps
import shared_environment
from on_verbs import BINDINGS
from shared_environment import TORCH, WITH_SYSTEM_PYVERBS

nox.needs_version = ">=2026.12.24"
nox.options.sessions = ["lint", "types", "docs", "tests", "verbs", "wheel", "history", "release"]
nox.options.reuse_existing_virtualenvs = True

RELEASES = ["18abc16", "9913a20"]  # the data of each must open, and the last one's programs run
VLLM = "vllm==0.33.0"
ONLY_FOR_GPUS = "PyNv", "apache-tvm", "fastsafe", "flashinfer", "humming", "instantt", "nvidia"
ONLY_FOR_GPUS += "nvtx", "quack", "tilelang", "tokenspeed", "torch"  # among vLLM's requirements
# For the benchmarks. They are installed without their dependencies, which would bring in CUDA.
ENGINES = "nixl-cu12==1.5.2", "mooncake-transfer-engine-non-cuda==0.3.13.post1"
# Many tests wait, so there are two workers more than cores. Each may take GiBs of memory.
PYTEST = "pytest", "-q", "--dist=worksteal", f"-n{min(len(os.sched_getaffinity(0)), 3) + 2}"


@nox.session(python=False)
def lint(session: nox.Session) -> None:
    """Style, and the rule that imports point down."""
    run = shared_environment.enter(session)
    run("ruff", "check", ".")
    run("ruff", "format", "--check", ".")
    run("lint-imports", silent=True)


@nox.session(python=False)
def types(session: nox.Session) -> None:
    """Strict mypy on the package, and that each `.pyi` file matches its compiled module."""
    run = shared_environment.enter(session)
    run("mypy")
    stubs = sorted(".".join(path.with_suffix("").parts) for path in Path("aiordma").rglob("*.pyi"))
    run("stubtest", "--mypy-config-file=pyproject.toml", *stubs)


@nox.session(python=False)
def docs(session: nox.Session) -> None:
    """Build the site into build/site. A broken link fails it, and so does a stale reference."""
    run = shared_environment.enter(session)
    run("python", "tools/reference.py", "--check")
    run("mkdocs", "build", "--strict", silent=True)


@nox.session(python=False, allow_parallel=True)
def wheel(session: nox.Session) -> None:
    """Build a wheel from the source package, and run the demo from it with no compiler."""
    run = shared_environment.enter(session)
    with tempfile.TemporaryDirectory() as folder:
        build = "python", "-m", "build", "--outdir", folder
        with environments.when_idle(run) as run_idly:
            run_idly(*build, env=environments.UNOPTIMISED, silent=True)
        (built,) = Path(folder).glob("*.whl")
        packaging_steps.check_contents(session, built)
        packaging_steps.run_demo(session, shared_environment.PYTHON, built, with_compiler=False)


@nox.session(python=False)
def tests(session: nox.Session) -> None:
    """The suite, over shm, TCP and a simulated RDMA device."""
    _run_suite(session, *session.posargs)


def _run_suite(session: nox.Session, *options: str) -> None:
    # Fresh buffers of tens of MiB then take a few page faults each, and not thousands.
    huge_pages = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}
    strictness = ["--no-skips"] if os.environ.get("CI") else []
    run = shared_environment.enter(session)
    run(*PYTEST, "-m", "not device", *strictness, *options, env=huge_pages)


@nox.session(python=False, allow_parallel=True)
def history(session: nox.Session) -> None:
    """Build the releases from the git history, ahead of `release`."""
    _built_releases(session)


@nox.session(python=False)
def release(session: nox.Session) -> None:
    """The releases' programs and stored data, on today's package."""
    session.env["AIORDMA_TEST_RELEASES"] = os.pathsep.join(map(str, _built_releases(session)))
    run = shared_environment.enter(session)
    run(*PYTEST, "--confcutdir=tests/release", "tests/release", *session.posargs)


def _built_releases(session: nox.Session) -> list[Path]:
    if missing := [commit for commit in RELEASES if not environments.in_history(commit)]:
        session.skip(f"the git history here lacks {', '.join(missing)}; use a full clone")
    idly = environments.when_idle(shared_environment.enter(session))
    with idly as run, ThreadPoolExecutor() as beside:
        return list(beside.map(partial(environments.build_release, session, run), RELEASES))


@nox.session(python=False, allow_parallel=True)
def verbs(session: nox.Session) -> None:
    """The suite on real verbs with both bindings and then, unless given arguments, `hosts`."""
    on_verbs.test(session, [*session.posargs], hosts=None if session.posargs else "short")


@nox.session(python=False)
def hosts(session: nox.Session) -> None:
    """Two test VMs that lose cards, or have a bad wire; then TCP. `-- long` tries worse wires."""
    on_verbs.test(session, None, hosts=(session.posargs or ["short"])[0])


@nox.session(python=False)
def matrix(session: nox.Session) -> None:
    """Every test on every transport and loop, and on real verbs with each binding."""
    _run_suite(session, "--whole-matrix", *session.posargs)
    on_verbs.test(session, ["--whole-matrix", *session.posargs])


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
        options = "-q", "-n", "2", "--whole-matrix", "--timeout=600", "-m", "not device"
        options += "-k", "not (tensors or strict or uvloop or trio)"
        session.run(python, "-m", "pytest", *options, *chosen, external=True)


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


@nox.session(python=False)
def model(session: nox.Session) -> None:
    """Many more random programs than the suite runs."""
    session.env["AIORDMA_TEST_EXAMPLES"] = (session.posargs or ["500"])[0]
    _run_suite(session, "--whole-matrix", "tests/promises/test_model.py", "-k", "random")


@nox.session(python=False)
def soak(session: nox.Session) -> None:
    """Ten minutes of traffic and killed peers on each transport, or the seconds given."""
    run = shared_environment.enter(session)
    on_verbs.prepare(session, run)
    command = f"AIORDMA_TEST_SOAK_SECONDS={(session.posargs or ['600'])[0]} python -m pytest -qs"
    command += " --whole-matrix tests/promises/test_soak.py -k 'not uvloop and not trio'"
    run("sh", "-c", f"{command} -m 'not device'")
    run(*on_verbs.arguments(BINDINGS[0], f"{command} -m device"))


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
    session.install("-e", ".[test]")
    on_verbs.prepare(session, session.run)
    chosen = shlex.join(["-k", "not tensors and not dask", *session.posargs])
    session.run(*on_verbs.arguments("pyverbs", f"{on_verbs.PYTEST} -n 1 {chosen}"), external=True)


@nox.session(**WITH_SYSTEM_PYVERBS)
def bench(session: nox.Session) -> None:
    """aiordma beside its peers and floors. Arguments go to `python -m benchmarks`."""

    def titles(*options: str) -> str:
        listing = "python", "-m", "benchmarks", *session.posargs, *options, "--list"
        return session.run(*listing, silent=True, stderr=subprocess.DEVNULL) or ""

    peers = "grpcio", "iceoryx2==0.10.0", "pyzmq", "ucxx-cu12"
    session.install("-e", ".[test]", TORCH, "matplotlib", *peers)
    session.install("--no-deps", *ENGINES)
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
    on_verbs.prepare(session, session.run)
    session.run("python", "-m", "compileall", "-q", "benchmarks")
    command += " --verbs"
    if shutil.which("micromamba"):  # for UCXX, whose own UCX has no verbs
        command += f" --ucx {environments.from_conda(session, 'ucx', 'ucx=1.22').parent}/lib"
    for binding in BINDINGS:
        session.log(f"with {binding}")
        arguments = on_verbs.arguments(binding, command, "--timeout", "3600")
        session.run(*arguments, external=True)
