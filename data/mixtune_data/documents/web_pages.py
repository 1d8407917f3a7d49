"""An HTML page's own content as Markdown. Only what is marked or built as navigation goes, so that no text is lost."""

import re
from typing import Any

from bs4 import BeautifulSoup, Tag
from markdownify import MarkdownConverter

_NEVER_TEXT = (
    "head, script, style, noscript, template, svg, iframe, button, select, input, dialog, img, nav, .headerlink, "
    "[role=navigation], [role=banner], [role=contentinfo], [role=search], [role=dialog], [aria-hidden=true]"
)
_FURNITURE = re.compile(
    r"(?:(?:site|page|main|top|global|side)[-_]?)?(?:nav(?:bar|igation|header|footer)?|menu|breadcrumbs?|toc|pagination)"
    r"|(?:site|global)[-_]?(?:header|footer)|footer|cookies?[-_]?(?:banner|bar|consent|notice)|skip[-_]?link",
    re.IGNORECASE,
)
_LEAST_LINKS, _IN_LINKS = 3, 0.9


def page_text(content: bytes, encoding: str | None) -> str:
    """Without an encoding, the one that the page declares."""
    page = BeautifulSoup(content, "lxml", from_encoding=encoding)
    for element in page.select(_NEVER_TEXT):
        element.decompose()
    mains = page.select("main, [role=main]")
    root: Tag = mains[0] if len(mains) == 1 else page
    letters = _letters(root)
    for element in root.find_all(("header", "footer", "aside", "div", "ul", "ol", "table", "p", "a")):
        if not element.decomposed and _is_furniture(element, letters):
            element.decompose()
    options: dict[str, Any] = {"heading_style": "ATX", "bullets": "-", "strip": ["a"], "table_infer_header": True}
    text = MarkdownConverter(escape_asterisks=False, escape_underscores=False, **options).convert_soup(root)
    return re.sub(r"\n\s*\n\s*\n", "\n\n", text)


def _is_furniture(element: Tag, page_letters: int) -> bool:
    if element.name in ("header", "footer", "aside") and not element.find_parent(("main", "article", "section")):
        is_title = element.name == "header" and element.find("h1") and not element.select("h1 a, a h1")
        return not is_title and 2 * _letters(element) < page_letters
    if any(map(_FURNITURE.fullmatch, [*element.get_attribute_list("class"), *element.get_attribute_list("id")])):
        return 2 * _letters(element) < page_letters  # A theme may give that name to what wraps the whole page.
    if element.name in ("ul", "div", "p") and len(links := element.select("a[href]")) >= _LEAST_LINKS:
        return sum(map(_letters, links)) >= _IN_LINKS * _letters(element)
    return False


def _letters(element: Tag) -> int:
    return sum(map(str.isalnum, element.get_text()))
