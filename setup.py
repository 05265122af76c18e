from pathlib import Path

from Cython.Build import cythonize
from setuptools import Extension, setup

MODULES = [
    "_base.guard",
    "_base.raw",
    "_base.survey",
    "_base.time_slice",
    "_loop.signals",
    "_memory.frees",
    "_memory.loan",
    "_memory.pins",
    "_memory.reserve",
    "_memory.spans",
    "_memory.views",
    "_protocol.flow",
    "_queues.assembler",
    "_queues.decoder",
    "_queues.encoder",
    "_queues.incoming",
    "_queues.outgoing",
    "_queues.receiver",
    "_queues.reference",
    "_queues.sender",
    "_rdma.via_ibverbs",
    "_remote_memory.transfers",
    "_remote_memory.write_frames",
    "_transports.shm.copier",
    "_transports.shm.ring",
    "_transports.tcp.pipe",
    "_transports.tcp.runs",
    "_transports.verbs.engine",
    "_transports.verbs.references",
    "sync._call",
]


def source_of(name: str) -> str:
    """A `.pyx` file, or else plain Python, whose C types are in the `.pxd` file beside it."""
    path = Path("aiordma", *name.split("."))
    return f"{path}.pyx" if path.with_suffix(".pyx").exists() else f"{path}.py"


setup(
    options={"build_ext": {"parallel": True}},
    ext_modules=cythonize(
        [
            Extension(
                f"aiordma.{name}",
                [source_of(name)],
                include_dirs=["aiordma/_base", "aiordma/_rdma"],
                depends=["aiordma/_base/copy.h", "aiordma/_base/helpers.h", "aiordma/_rdma/abi.h"],
                libraries=["dl"] if name.endswith("ibverbs") else [],
                extra_compile_args=["-O2", "-g0"],
            )
            for name in MODULES
        ],
        build_dir="build",
        language_level=3,
        compiler_directives={
            # Plain C methods, which the interpreter calls fastest.
            "binding": False,
            "always_allow_keywords": False,
            "annotation_typing": False,  # annotations are for mypy
        },
    ),
)
