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

    @property
    def file_name(self):
        """From a first line such as `# train.py`, or None."""
        named = re.match(r"# (\w+\.(?:py|yaml))\n", self.code)
        return named and named[1]


def examples(page):
    found = []
    for language, code in _FENCED.findall(page.read_text(encoding="utf-8")):
        if language == "text" and found and not found[-1].output:
            found[-1].output = code
        else:
            found.append(Example(language, code))
    return found


def commands(example):
    """Each command of a shell example as a list of words, with the exit code that a comment gives it, or 0."""
    for line in re.split(r"\n|&&", example.code.replace("\\\n", " ")):
        if words := shlex.split(line, comments=True):
            stated = re.search(r"# exits with (\d+)", line)
            yield words, int(stated[1]) if stated else 0


def prose(page):
    return _FENCED.sub("", page.read_text(encoding="utf-8"))


def relative_links(page):
    return [target for target in re.findall(r"\]\(([^)]+)\)", prose(page)) if "://" not in target]


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.+)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}
