"""Writes operators.md from the code. Run it after adding an operator: python docs/generate_operators.py"""

import textwrap
from collections.abc import Collection
from pathlib import Path

from onnx import defs

from dataflow_rt.frontends.onnx import functions
from dataflow_rt.frontends.onnx.limits import NEWEST_OPSETS
from dataflow_rt.frontends.onnx.node import all_translations
from dataflow_rt.frontends.tflite.importer import supported_operators
from dataflow_rt.frontends.tflite.schema import enum_names
from dataflow_rt.ops.registry import all_operators

PAGE = Path(__file__).with_name("operators.md")

INTRODUCTION = """\
# Operators

The operators that load: ONNX's by domain, then [TFLite's and circle's](#tflite-and-circle), then
[those that can be trained through](#gradients). [ONNX models](onnx.md) covers opsets, limits and operators of
your own. `python docs/generate_operators.py` writes this page.
"""

TFLITE = """\
## TFLite and circle

[TFLite, circle and nnpackage](tflite.md) covers their types, and the forms that are refused.
"""

GRADIENTS = """\
## Gradients

Training passes through these, and through any operator that is translated to them at load.
"""


def paragraph(lead: str, names: Collection[str]) -> list[str]:
    return [textwrap.fill(f"{lead} ({len(names)}): {', '.join(sorted(names))}.", 110) + "\n"] if names else []


def standard_section(domain: str, newest: int) -> list[str]:
    supported, missing = [], []
    for (its_domain, name), versions in functions.standard_versions().items():
        if its_domain == domain and versions[0] <= newest:
            has_body = functions.has_body(defs.get_schema(name, newest, domain))
            runs = has_body or functions.is_native(f"{domain}.{name}".removeprefix("."))
            (supported if runs else missing).append(name)
    return [
        f"## {domain or 'ai.onnx'}, up to opset {newest}\n",
        *paragraph("Supported", supported),
        *paragraph("Not supported", missing),
    ]


def tflite_section() -> list[str]:
    supported, builtin = supported_operators(), set(enum_names("BuiltinOperator").values()) - {"CUSTOM"}
    stablehlo = {name for name in builtin if name.startswith("STABLEHLO_")}
    return [
        TFLITE,
        *paragraph("Builtin", supported & builtin),
        *paragraph("Custom", supported - builtin),
        *paragraph(
            "Not supported, apart from the other STABLEHLO operators", builtin - supported - stablehlo
        ),
    ]


def gradient_section() -> list[str]:
    standard = {name for _, name in functions.standard_versions()}
    names = [name for name, operator in all_operators().items() if operator.gradient and name in standard]
    return [GRADIENTS, *paragraph("With a gradient", names)]


def page() -> str:
    parts = [INTRODUCTION]
    for domain, newest in NEWEST_OPSETS.items():
        parts += standard_section(domain, newest)
    theirs = [name.rpartition(".")[2] for name in all_translations() if name.startswith("com.microsoft.")]
    parts += ["## com.microsoft\n", *paragraph("Supported", theirs)]
    return "\n".join([*parts, *tflite_section(), *gradient_section()])


if __name__ == "__main__":
    PAGE.write_text(page())
