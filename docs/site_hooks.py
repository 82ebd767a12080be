"""MkDocs hooks that add the pages and notebooks from outside `docs/` to the site.

Links are written for the repository, where `docs/` is a subfolder. In the site all pages lie side by side.
"""

from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

ROOT = Path(__file__).parents[1]
ROOT_PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", ROOT / "CONTRIBUTING.md"]


def on_files(files: Files, config: MkDocsConfig) -> Files:
    for path in [*ROOT_PAGES, *ROOT.glob("notebooks/*.ipynb")]:
        files.append(File.generated(config, path.relative_to(ROOT).as_posix(), abs_src_path=str(path)))
    return files


def on_page_markdown(markdown: str, **_: object) -> str:
    return markdown.replace("](docs/", "](").replace("](../", "](")
