"""An HTML page's own content as Markdown. Only what is marked or built as navigation goes, so that no text is lost."""

import copy
import re
from typing import Any

from bs4 import BeautifulSoup, Tag
from bs4.dammit import EncodingDetector
from markdownify import MarkdownConverter

from mixtune_data.documents.document import Document, refused
from mixtune_data.rows.record import wrong_encoding

MAX_NESTING = 200
_NEVER_TEXT = (
    "head, script, style, noscript, template, svg, iframe, select, input, dialog, img, nav, .headerlink, "
    "[role=navigation], [role=banner], [role=contentinfo], [role=search], [role=dialog]"
)
_FURNITURE = re.compile(
    r"(?:(?:site|page|main|top|global|side)[-_]?)?(?:nav(?:bar|igation|header|footer)?|menu|breadcrumbs?|toc|pagination)"
    r"|(?:site|global)[-_]?(?:header|footer)|footer|cookies?[-_]?(?:banner|bar|consent|notice)|skip[-_]?link",
    re.IGNORECASE,
)
_HOLDERS_OF_TEXT = ("h1", "h2", "h3", "h4", "h5", "h6", "dt", "p")
_LEAST_LINKS, _IN_LINKS = 3, 0.9


def web_page(content: bytes, encoding: str) -> Document:
    """The page's own declaration counts, unless the source names an encoding."""
    if encoding == "utf-8-sig":
        content, marked = EncodingDetector.strip_byte_order_mark(content)
        encoding = marked or EncodingDetector.find_declared_encoding(content, is_html=True) or "utf-8"
        encoding = "cp1252" if encoding.lower() in ("iso-8859-1", "us-ascii") else encoding  # As browsers read them.
    try:
        page = BeautifulSoup(content.decode(encoding), "lxml")
    except (UnicodeError, LookupError):
        return refused("invalid_encoding", wrong_encoding(encoding).detail)
    level: list[Tag] = [page]
    for _ in range(MAX_NESTING):
        level = [child for element in level for child in element.children if isinstance(child, Tag)]
    if level:
        return refused(
            "too_complex", f"The page nests elements over {MAX_NESTING} deep. Save it from a browser as PDF."
        )
    return Document(_markdown(page))


def _markdown(page: BeautifulSoup) -> str:
    for element in page.select(_NEVER_TEXT):
        element.decompose()
    for element in page.select("button, [aria-hidden=true]"):  # An accordion keeps questions and answers in these.
        if not element.decomposed and _letters(element) < 12 and not element.find_parent(_HOLDERS_OF_TEXT):
            element.decompose()
    mains = page.select("main, [role=main]")
    root: Tag = mains[0] if len(mains) == 1 else page
    letters = _letters(root)
    for element in root.find_all(("header", "footer", "aside", "div", "ul", "ol", "table", "p", "a")):
        if not element.decomposed and _is_furniture(element, letters):
            element.decompose()
    _repeat_spanning_cells(root)
    options: dict[str, Any] = {"heading_style": "ATX", "bullets": "-", "strip": ["a"], "table_infer_header": True}
    options |= {"sup_symbol": "<sup>", "sub_symbol": "<sub>"}  # Or ten to the sixth would read 106.
    text = MarkdownConverter(escape_asterisks=False, escape_underscores=False, **options).convert_soup(root)
    return re.sub(r"\n\s*\n\s*\n", "\n\n", text)


def _repeat_spanning_cells(root: Tag) -> None:
    """Markdown has no cell over several rows, and without one the cells of the rows below move left."""
    for row in root.find_all("tr"):
        for at, cell in enumerate(row.find_all(("td", "th"), recursive=False)):
            span = str(cell.get("rowspan", ""))
            if re.fullmatch("[2-9]|[1-9][0-9]", span) and (below := row.find_next_sibling("tr")):
                twin, cells = copy.copy(cell), below.find_all(("td", "th"), recursive=False)
                twin["rowspan"] = str(int(span) - 1)
                below.insert(below.index(cells[at]) if at < len(cells) else len(below.contents), twin)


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
