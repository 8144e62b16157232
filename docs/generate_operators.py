"""Writes operators.md from the code. Run it after adding an operator: python docs/generate_operators.py"""

import textwrap
from pathlib import Path

from onnx import defs

from dataflow_rt.frontends.onnx import functions
from dataflow_rt.frontends.onnx.limits import NEWEST_OPSETS
from dataflow_rt.frontends.onnx.node import all_translations

PAGE = Path(__file__).with_name("operators.md")

INTRODUCTION = """\
# Operators

The ONNX operators that load, by domain. [ONNX models](onnx.md) covers opsets, limits and operators of your
own. `python docs/generate_operators.py` writes this page.
"""


def paragraph(lead: str, names: list[str]) -> list[str]:
    return [textwrap.fill(f"{lead}: {', '.join(sorted(names))}.", 110) + "\n"] if names else []


def standard_section(domain: str, newest: int) -> list[str]:
    supported, missing = [], []
    for (its_domain, name), versions in functions.standard_versions().items():
        if its_domain == domain and versions[0] <= newest:
            has_body = functions.has_body(defs.get_schema(name, newest, domain))
            runs = has_body or functions.is_native(f"{domain}.{name}".removeprefix("."))
            (supported if runs else missing).append(name)
    return [
        f"## {domain or 'ai.onnx'}, up to opset {newest}\n",
        *paragraph(f"Supported ({len(supported)})", supported),
        *paragraph(f"Not supported ({len(missing)})", missing),
    ]


def page() -> str:
    parts = [INTRODUCTION]
    for domain, newest in NEWEST_OPSETS.items():
        parts += standard_section(domain, newest)
    theirs = [name.rpartition(".")[2] for name in all_translations() if name.startswith("com.microsoft.")]
    parts += ["## com.microsoft\n", *paragraph(f"Supported ({len(theirs)})", theirs)]
    return "\n".join(parts)


if __name__ == "__main__":
    PAGE.write_text(page())
