"""Finds a page's Python blocks and `dataflow-rt` commands. As a program, it runs them in the current folder.

Nothing leaves the host: the hub and the bucket are folders, and a command for a cluster is only parsed.
"""

import re
import shlex
import sys
from pathlib import Path
from typing import NamedTuple

from dataflow_rt import cli
from dataflow_rt.frontends import hub
from tests.docs.stock import assumed_names

FENCED = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
_COMMAND = re.compile(r"^(?:\$ )?dataflow-rt ((?:.*\\\n)*.*)", re.MULTILINE)


class Snippet(NamedTuple):
    lines_above: int
    code: str
    backend: str


def snippets(page):
    text = page.read_text("utf-8")
    for block in FENCED.finditer(text):
        if block[1] == "python":
            backend = "cuda" if '"cuda"' in block[2] else "cpu"
            yield Snippet(text.count("\n", 0, block.start(2)), block[2], backend)
        elif block[1] in ("sh", ""):
            for command in _COMMAND.finditer(text, *block.span(2)):
                words = shlex.split(command[1].replace("\\\n", "").replace("s3://", ""), comments=True)
                on_gpu = any("cuda" in word for word in words)
                needs_more = "--scheduler" in words or (on_gpu and "--workers" in words)
                code = (
                    f"cli.make_parser().parse_args({words})"
                    if needs_more
                    else f"assert cli.main({words}) == 0"
                )
                backend = "cuda" if on_gpu and not needs_more else "cpu"
                yield Snippet(text.count("\n", 0, command.start()), code, backend)


def follow(page, backend):
    hub._fetch = lambda repository, name, revision: Path("hub", repository, name).absolute()
    names = {"__name__": "page", "cli": cli, **assumed_names(page.name)}
    for snippet in snippets(page):
        if snippet.backend in ("cpu", backend):
            exec(compile("\n" * snippet.lines_above + snippet.code, str(page), "exec"), names)


if __name__ == "__main__":
    follow(Path(sys.argv[1]), sys.argv[2])
