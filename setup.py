"""Compiles the path of every record with mypyc. With no C compiler, it runs as plain Python."""

import sys
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory

from setuptools import setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CCompilerError, ExecError, PlatformError

COMPILED = {
    "schemas": "amount_fields avro bulk_decode bulk_encode json_form partitioning",
    "projections/fold": "arithmetic facts fixed_point holds pool rebuild rules serialize tracker",
    "projections/drift": "attribution case changes chart_points comparing detector doubts effects "
    "judge recorder residue retention runs timing watch window",
    "projections/shard": "outbox shard",
    "projections/tables": "finding_checks",
    "projections/history": "billing bills drift_rows open_run recorder runs",
    "streams/log": "decode routing",
    "streams/checkpoints": "time_index",
}
FOLDERS = "api", "cli", "infra", "projections", "schemas", "streams"
PACKAGES = [
    ".".join(["resledger", *marker.parent.parts])
    for folder in FOLDERS
    for marker in sorted(Path(folder).rglob("__init__.py"))
]


class BuildIfPossible(build_ext):
    def run(self):
        try:
            super().run()
        except (CCompilerError, ExecError, PlatformError) as error:
            self.warn(f"resledger stays plain Python, which folds more slowly: {error}")
            for output in self.get_outputs():  # A part is of no use without the rest.
                Path(output).unlink(missing_ok=True)


def extensions(scratch):
    from mypyc.build import mypycify

    # mypy names a module by its path, and would prefer an installed copy to a namespace package.
    (root := Path(scratch, "resledger")).mkdir()
    (root / "__init__.py").touch()
    for folder in FOLDERS:
        (root / folder).symlink_to(Path(folder).absolute())
    files = [
        f"resledger/{package}/{module}.py"
        for package, modules in COMPILED.items()
        for module in modules.split()
    ]
    options = ["--ignore-missing-imports", "--follow-imports=silent"]
    with chdir(scratch):
        return mypycify(
            [*options, *files], opt_level="2", debug_level="0", target_dir=f"{scratch}/c"
        )


if "bdist_wheel" in sys.argv:  # Not an editable install, where compiled code would hide edits.
    with TemporaryDirectory() as scratch:  # So that nothing from an earlier build is packed.
        setup(
            packages=PACKAGES,
            ext_modules=extensions(scratch),
            cmdclass={"build_ext": BuildIfPossible},
            options={"build": {"build_base": f"{scratch}/build"}},
        )
else:
    setup(packages=PACKAGES)
