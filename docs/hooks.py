"""An MkDocs hook that gives the site a page for each linked file outside docs/.

Pages link to such files by relative paths, which work in a clone. The site has only docs/, so each
of those files and folders gets a page under repository/, and the links are pointed there.
"""

import posixpath
import re
from pathlib import Path

from mkdocs.structure.files import File

ROOT = Path(__file__).parents[1]
FOLDER = "repository"
LINK = re.compile(r"(?<=\]\()[^):#\s]+(?=(?:#[^)]*)?\))")


def on_files(files, config):
    pending = [f"docs/{each.src_uri}" for each in files.documentation_pages()]
    seen = set(pending)
    while pending:
        path = pending.pop()
        text = _markdown(path)
        if not path.startswith("docs/"):
            files.append(File.generated(config, _page(path), content=text))
        for link in LINK.findall(text) if _has_links(path) else ():
            target = _target(path, link)
            # A link to nothing gets no page, so that the strict build reports it.
            if target not in seen and not target.startswith("docs/") and (ROOT / target).exists():
                seen.add(target)
                pending.append(target)


def on_page_markdown(markdown, page, **_):
    uri = page.file.src_uri
    path = _source(uri)
    if not path.startswith("docs/") and path != "CHANGELOG.md":
        page.meta["search"] = {"exclude": True}
    if not _has_links(path):
        return markdown
    here = posixpath.dirname(uri) or "."
    return LINK.sub(lambda link: posixpath.relpath(_page(_target(path, link[0])), here), markdown)


def _page(path):
    """The site's page for a path in the repository."""
    if path.startswith("docs/"):
        return path.removeprefix("docs/")
    return f"{FOLDER}/{path.removesuffix('.md')}.md"


def _source(uri):
    """The inverse of `_page`."""
    if not uri.startswith(f"{FOLDER}/"):
        return f"docs/{uri}"
    path = uri.removeprefix(f"{FOLDER}/")
    return path if (ROOT / path).exists() else path.removesuffix(".md")


def _has_links(path):
    return path.endswith(".md") or (ROOT / path).is_dir()


def _target(path, link):
    return posixpath.normpath(posixpath.join(posixpath.dirname(path), link))


def _markdown(path):
    file = ROOT / path
    if file.is_dir():
        names = [each.relative_to(file) for each in sorted(file.rglob("*.py")) if each.read_text()]
        return f"# {path}\n\n" + "".join(f"- [`{name}`]({file.name}/{name})\n" for name in names)
    if file.suffix == ".md":
        return file.read_text()
    return f"# `{path}`\n\n````{file.suffix[1:]}\n{file.read_text()}````\n"
