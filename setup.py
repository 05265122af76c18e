from Cython.Build import cythonize
from setuptools import Extension, setup

MODULES = [
    "_loop.guard",
    "_memory",
    "_protocol.flow",
    "_spans",
    "_transports.shm.ring",
    "_transports.verbs.pipe",
]

setup(
    options={"build_ext": {"parallel": True}},
    ext_modules=cythonize(
        [
            Extension(
                f"aiordma.{name}",
                [f"aiordma/{name.replace('.', '/')}.pyx"],
                include_dirs=["aiordma"],
                depends=["aiordma/_copy.h"],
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
