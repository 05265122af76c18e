from Cython.Build import cythonize
from setuptools import Extension, setup

MODULES = [
    "_base.guard",
    "_base.raw",
    "_base.survey",
    "_base.time_slice",
    "_loop.signals",
    "_memory.loan",
    "_memory.reserve",
    "_memory.spans",
    "_protocol.flow",
    "_queues.receiver",
    "_queues.sender",
    "_rdma.via_ibverbs",
    "_remote_memory.transfers",
    "_remote_memory.write_frames",
    "_transports.shm.copier",
    "_transports.shm.ring",
    "_transports.verbs.engine",
    "sync._call",
]

setup(
    options={"build_ext": {"parallel": True}},
    ext_modules=cythonize(
        [
            Extension(
                f"aiordma.{name}",
                [f"aiordma/{name.replace('.', '/')}.pyx"],
                include_dirs=["aiordma/_base", "aiordma/_rdma"],
                depends=["aiordma/_base/copy.h", "aiordma/_rdma/abi.h"],
                libraries=["dl"] if name.endswith("ibverbs") else [],
                extra_compile_args=["-O2", "-g0"],
            )
            for name in MODULES
        ],
        build_dir="build",
        language_level=3,
        # Plain C methods, which the interpreter calls fastest.
        compiler_directives={"binding": False, "always_allow_keywords": False},
    ),
)
