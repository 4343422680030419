"""MkDocs hooks that give each example a page, so that a link to one works in the repository and on the site."""

import re
from pathlib import Path

from mkdocs.structure.files import File

EXAMPLES = Path(__file__).parent.parent / "examples"


def on_files(files, config):
    for path in sorted(EXAMPLES.glob("*.py")):
        content = f"# {path.name}\n\n````python\n{path.read_text(encoding='utf-8')}````\n"
        files.append(File.generated(config, f"examples/{path.stem}.md", content=content))
    return files


def on_page_markdown(markdown, **_):
    return re.sub(r"\.\./(examples/\w+)\.py\)", r"\1.md)", markdown)
