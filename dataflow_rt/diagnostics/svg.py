"""The few SVG elements that the pictures need. All text and attributes are escaped here."""

from __future__ import annotations

from collections.abc import Iterable
from html import escape

from dataflow_rt.diagnostics.text import printable

INK = "#1f2933"
FAINT = "#7b8794"
# Okabe and Ito's, which stay apart with any colour vision.
COLOURS = ("#56b4e9", "#e69f00", "#009e73", "#cc79a7", "#f0e442", "#0072b2", "#d55e00")
GREY = "#b8c0c8"
# A generous mean width of a letter, as a share of the font's size.
LETTER_WIDTH = 0.58


def element(tag: str, content: str = "", tooltip: str = "", **attributes: object) -> str:
    """`content` is markup."""
    shown = {
        name: f"{value:.2f}" if isinstance(value, float) else value for name, value in attributes.items()
    }
    pairs = "".join(f' {name.replace("_", "-")}="{escape(str(value))}"' for name, value in shown.items())
    title = f"<title>{escape(printable(tooltip))}</title>" if tooltip else ""
    return f"<{tag}{pairs}>{title}{content}</{tag}>"


def text(x: float, y: float, words: str, size: int = 12, anchor: str = "start", **attributes: str) -> str:
    style = {"fill": INK, **attributes}
    return element(
        "text", escape(printable(words)), "", x=x, y=y, font_size=size, text_anchor=anchor, **style
    )


def document(width: float, height: float, elements: Iterable[str]) -> str:
    page = element("rect", width="100%", height="100%", fill="white")
    return element(
        "svg",
        "\n".join(["", page, *elements, ""]),
        xmlns="http://www.w3.org/2000/svg",
        width=round(width),
        height=round(height),
        viewBox=f"0 0 {round(width)} {round(height)}",
        font_family="Helvetica, Arial, sans-serif",
    )
