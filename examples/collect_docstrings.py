"""Write docstrings of Python's standard library to a CSV: real text that every machine has.

python examples/collect_docstrings.py docstrings.csv
"""

import argparse
import ast
import csv
import sysconfig
from collections.abc import Iterator
from itertools import islice
from pathlib import Path


def docstrings() -> Iterator[tuple[str, str]]:
    """The name and text of each, from the public modules that are single files first."""
    library = Path(sysconfig.get_path("stdlib"))
    for path in [*sorted(library.glob("[a-z]*.py")), *sorted(library.glob("[a-s]*/[a-z]*.py"))]:
        module = ".".join(path.relative_to(library).with_suffix("").parts)
        if not module.startswith(("site-packages", "idlelib")):
            yield from _public(ast.parse(path.read_bytes()), module)


def _public(node: ast.Module | ast.ClassDef | ast.FunctionDef, name: str) -> Iterator[tuple[str, str]]:
    if text := ast.get_docstring(node):
        yield name, text
    for child in node.body:
        if isinstance(child, ast.ClassDef | ast.FunctionDef) and not child.name.startswith("_"):
            yield from _public(child, f"{name}.{child.name}")


def write_csv(path: Path, rows: int) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("name", "text"), *islice(docstrings(), rows)])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("csv", type=Path)
    parser.add_argument("--rows", type=int, default=3000)
    arguments = parser.parse_args()
    write_csv(arguments.csv, arguments.rows)
