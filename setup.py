"""Builds the package `shardhead` from the checkout. pyproject.toml has all other settings.

In the checkout, the modules import each other as `data`, `utils` and so on. Installed, those names may be the user's
own. So the build puts `shardhead.` in front of them, and changes nothing else: every line keeps its number.
"""

import ast
import re
import shutil
from pathlib import Path

from setuptools import setup
from setuptools.command.build_py import build_py
from setuptools.command.editable_wheel import editable_wheel


def with_package_imports(source: str, ours: set[str], file: str) -> str:
    """`ours` are the top-level names."""
    lines = source.encode().split(b"\n")  # as bytes, in which `ast` counts its columns
    imports = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Import | ast.ImportFrom)]
    for node in sorted(imports, key=lambda node: -node.col_offset):
        before, statement = lines[node.lineno - 1][: node.col_offset], lines[node.lineno - 1][node.col_offset :]
        if isinstance(node, ast.ImportFrom):
            if node.level == 0 and (node.module or "").partition(".")[0] in ours:
                statement = re.sub(rb"from\s+", b"from shardhead.", statement, count=1)
        elif all(alias.name in ours for alias in node.names):
            statement = b"from shardhead " + statement
        elif any(alias.name.partition(".")[0] in ours for alias in node.names):
            raise SystemExit(f"error: {file}, line {node.lineno}: write this import of our own as `from ... import`")
        lines[node.lineno - 1] = before + statement
    return b"\n".join(lines).decode()


class BuildPackage(build_py):
    def run(self) -> None:
        package = Path(self.build_lib, "shardhead")
        shutil.rmtree(package, ignore_errors=True)  # or it would ship modules that have been deleted since
        super().run()
        (package / "setup.py").unlink(missing_ok=True)
        ours = {path.stem for path in package.iterdir()}
        for file in package.rglob("*.py"):
            source = file.read_text(encoding="utf-8")
            file.write_text(with_package_imports(source, ours, str(file.relative_to(package))), encoding="utf-8")
        # Without this file, a clone called shardhead in the working folder would come before the installed modules.
        (package / "__init__.py").write_text(f'"""{self.distribution.get_description()}."""\n')


class RefuseEditable(editable_wheel):
    def run(self) -> None:
        raise SystemExit(
            "error: an editable install would leave shardhead's modules importing your project's `data` and `utils`: "
            "run the scripts in the checkout, or install without -e, and again after each change"
        )


setup(cmdclass={"build_py": BuildPackage, "editable_wheel": RefuseEditable})
