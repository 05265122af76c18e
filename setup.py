from pathlib import Path

from Cython.Build import cythonize
from setuptools import Extension, setup

PACKAGE = Path("aiordma")
# Plain Python is compiled if a `.pxd` file beside it gives its C types.
PURE = [path for path in PACKAGE.rglob("*.py") if path.with_suffix(".pxd").exists()]
SOURCES = sorted([*PACKAGE.rglob("*.pyx"), *PURE])
HEADERS = sorted(PACKAGE.rglob("*.h"))

setup(
    options={"build_ext": {"parallel": True}},
    ext_modules=cythonize(
        [
            Extension(
                ".".join(source.with_suffix("").parts),
                [str(source)],
                include_dirs=sorted({str(header.parent) for header in HEADERS}),
                depends=list(map(str, HEADERS)),
                libraries=["dl"] if source.stem.endswith("ibverbs") else [],
                extra_compile_args=["-O2", "-g0"],
            )
            for source in SOURCES
        ],
        build_dir="build",
        language_level=3,
        compiler_directives={
            # Plain C methods, which the interpreter calls fastest.
            "binding": False,
            "always_allow_keywords": False,
            "auto_pickle": False,
            "autotestdict": False,
            "annotation_typing": False,  # annotations are for mypy
        },
    ),
)
