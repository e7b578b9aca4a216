"""Runs the `sh` and `python` blocks of each page, in order, in an empty folder.

A page's Python blocks share their variables. Each shell block starts afresh, and stops at a failure.
"""

import json
import re
import sys
import textwrap

import pytest

from tests.program import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)
READER = """
import json, os, subprocess, sys

page, blocks = json.loads(sys.argv.pop())
folder, names = os.getcwd(), {"__name__": "__main__"}
for line, language, code in blocks:
    print(f"{page}:{line}", file=sys.stderr, flush=True)
    if language == "python":
        exec(compile("\\n" * line + code, page, "exec"), names)
    elif status := subprocess.call(["bash", "-e", "-o", "pipefail", "-c", code], cwd=folder, env=os.environ):
        sys.exit(f"the block at {page}:{line} ended with status {status}")
"""


def examples(page):
    text = page.read_text(encoding="utf-8")
    return [
        (text.count("\n", 0, block.start()) + 1, block[1], textwrap.dedent(block[2]))
        for block in BLOCK.finditer(text)
        if block[1] in ("sh", "python")
    ]


def follow(ddl, page, folder, status=0):
    words = json.dumps([str(page), examples(page)])
    env = {"MPLBACKEND": "agg"}
    return ddl.command(sys.executable, "-c", READER, words, cwd=folder, env=env, status=status, timeout=600)


@pytest.mark.system
@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=lambda page: page.name)
def test_the_examples_run(ddl, page, tmp_path):
    follow(ddl, page, tmp_path)


@pytest.mark.parametrize("last", ["sh\nfalse | cat\ntrue", "python\nassert answer != 42"])
def test_a_failing_example_is_noticed(ddl, tmp_path, last):
    page = tmp_path / "page.md"
    page.write_text(f"```text\nexit 1\n```\n```python\nanswer = 42\n```\n```{last}\n```\n")
    assert f"{page}:7" in follow(ddl, page, tmp_path, status=1).stderr


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", BLOCK.sub("", page.read_text(encoding="utf-8")))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    prose = re.sub(r"`[^`]*`", "", BLOCK.sub("", page.read_text(encoding="utf-8")))
    found = re.findall(r"\]\((?!\w+:)([^)#\s]*)#?([^)]*)\)", prose)
    return [(page.parent / path if path else page, anchor) for path, anchor in found]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    for target, anchor in links(page):
        assert target.exists()
        assert not anchor or anchor in anchors(target)


def test_the_readme_lists_every_page():
    assert set(PAGES[1:]) <= {target for target, _ in links(PAGES[0])}
