"""The examples in the docs run, and their links lead somewhere."""

import os
import re
import subprocess
import sys
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest

from mlsys_kit.hardware import cuda

ROOT = Path(__file__).resolve().parents[1]
PAGES = {
    page.relative_to(ROOT).as_posix(): page.read_text(encoding="utf-8")
    for page in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
}
FENCE = re.compile(r"^( *)```(\w*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)


def program(text):
    """A page's python blocks, each on its own line numbers, so that a traceback points into the page."""
    lines = []
    for block in FENCE.finditer(text):
        if block[2] == "python":
            lines += [""] * (text.count("\n", 0, block.start(3)) - len(lines))
            lines += [line.removeprefix(block[1]) for line in block[3].splitlines()]
    return "\n".join(lines)


def links(text):
    prose = re.sub(r"`[^`\n]*`", "", FENCE.sub("", text))
    found = re.findall(r'\]\(([^)\s]+)|(?:src|href)="([^"]+)|^\[[^\]]+\]: +(\S+)', prose, re.MULTILINE)
    return [url for url in (urlsplit("".join(groups)) for groups in found) if not url.scheme]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", FENCE.sub("", page.read_text(encoding="utf-8")), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_blocks_and_links_are_found():
    text = (
        "```python\na\n```\n[b](c.md#d) `[e](f)`\n```py\n[g](h)\n```\n  ```python\n  i\n  ```\n[j](https://k)"
    )
    assert program(text) == "\na" + "\n" * 7 + "i"
    assert [(url.path, url.fragment) for url in links(text)] == [("c.md", "d")]


@pytest.mark.parametrize("name", [name for name, text in PAGES.items() if program(text)])
def test_examples_run_in_order(name, tmp_path):
    if "__global__" in program(PAGES[name]) and not cuda.nvrtc_version():
        pytest.skip("its CUDA C needs NVRTC")
    script = tmp_path / f"{Path(name).stem}_page.py"
    script.write_text(program(PAGES[name]), encoding="utf-8")
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    subprocess.run([sys.executable, script], cwd=tmp_path, env=environment, check=True, timeout=300)


@pytest.mark.parametrize("name", PAGES)
def test_relative_links_lead_somewhere(name):
    broken = []
    for url in links(PAGES[name]):
        target = (ROOT / name).parent / unquote(url.path) if url.path else ROOT / name
        heading = url.fragment if target.suffix == ".md" else ""
        if not target.exists() or (heading and heading not in anchors(target)):
            broken.append(url.geturl())
    assert broken == []
