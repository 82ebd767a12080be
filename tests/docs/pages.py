"""The manual's pages, read as fenced blocks, shell commands and links."""

import re
import shlex
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
_FENCED = re.compile(r"^```(\w*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)


@dataclass
class Example:
    """`output` is the `text` block that follows it, if there is one."""

    language: str
    code: str
    output: str = ""


def examples(page):
    found = []
    for language, code in _FENCED.findall(page.read_text(encoding="utf-8")):
        if language == "text" and found and found[-1].language == "python" and not found[-1].output:
            found[-1].output = code
        else:
            found.append(Example(language, code))
    return found


def commands(example):
    """Each command of a shell example, as a list of words."""
    parts = re.split(r"\n|&&", example.code.replace("\\\n", " "))
    return [words for part in parts if (words := shlex.split(part, comments=True))]


def prose(page):
    return _FENCED.sub("", page.read_text(encoding="utf-8"))


def relative_links(page):
    return [target for target in re.findall(r"\]\(([^)]+)\)", prose(page)) if "://" not in target]


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.+)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}
