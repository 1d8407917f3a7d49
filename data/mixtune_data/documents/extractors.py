"""A file's bytes as Markdown, by the library for its format. None of them loads a model or uses the network."""

import re

from mixtune_data.documents.document import LOCKED, MAX_PAGES, NO_TEXT, Document, Original, refused
from mixtune_data.documents.running_lines import joined

LIBRARIES = ("pdf-inspector", "firecrawl-anydoc", "markdownify")
_BARE_LINK = re.compile(r"\[([^\]\s]{1,2000})\]\(\1\)")
_CONTENTS_ENTRY = re.compile(r"^ *(?:-|\d+\.) \[[^\n]{1,300}\]\(#[^)\s]*\)\n+", re.MULTILINE)
_INNER_LINK = re.compile(r"\[((?:[^\]\\\n]|\\.){0,300})\]\(#[^)\s]*\)|<a id=\"[^\"]*\"></a>")
_RULE = re.compile(r"(?:[.~=_*·-] ?){10,}")
_PICTURE = re.compile(r"\[Image: [^\]]*\]")
_FALSE_TABLE = re.compile(r"\|[^|\n]{400,}\|")
_WHOLE_PAGE = [0.0, 0.0, 1e6, 1e6]
_LEAST_PAGE_CHARS = 100
"""A scan may carry a stamp or a page number as text."""


def extract(original: Original) -> Document:
    if original.suffix == ".pdf":
        document = _pdf(original.content)
    elif original.suffix in (".html", ".htm", ".xhtml"):
        from mixtune_data.documents.web_pages import web_page

        document = web_page(original.content, original.encoding)
    else:
        document = _office(original.content, original.suffix)
    if document.fault:
        return document
    text = _BARE_LINK.sub(r"\1", document.text).strip()
    return document._replace(text=text) if re.search(r"\w", text) else NO_TEXT


def _damaged(error: Exception) -> Document:
    cause = " ".join(str(error).split())[:150]
    return refused("damaged", f"The file is damaged, or not what its name says ({cause}). Copy or save it again.")


def _pdf(content: bytes) -> Document:
    import pdf_inspector

    try:
        if (pages := pdf_inspector.classify_pdf_bytes(content).page_count) > MAX_PAGES:
            return refused("too_large", f"The file has {pages:,} pages, and {MAX_PAGES:,} are read at most. Split it.")
        texts = _page_texts(content)
    except ValueError as error:
        return LOCKED if "encrypted" in str(error).lower() else _damaged(error)
    if not any(texts):
        return refused("scanned", "The file is scanned, or its text cannot be read. Run OCR on it, as with ocrmypdf.")
    unread = tuple(number for number, text in enumerate(texts, 1) if text is None)
    return Document(joined([re.sub("</?u>", "", text or "") for text in texts]), pages, unread)


def _page_texts(content: bytes) -> list[str | None]:
    """None for a page that cannot be read.

    The library gives no Markdown for a page that it doubts, among them those with dotted lines and the scans to
    which OCR has added a text. It may also take a whole page for part of a small ruled table, and deal its lines
    among the cells. Of all these, the plain text is taken.
    """
    import pdf_inspector

    pages = pdf_inspector.extract_pages_markdown_bytes(content).pages
    texts: list[str | None] = [page.markdown for page in pages]
    doubted = [page for page in pages if (page.needs_ocr and page.ocr_reason) or _FALSE_TABLE.search(page.markdown)]
    regions = [(page.page, [_WHOLE_PAGE]) for page in doubted]
    found = pdf_inspector.extract_text_in_regions_bytes(content, regions) if doubted else []
    for page, plain in zip(doubted, found, strict=True):
        text = _PICTURE.sub("", plain.regions[0].text).strip()
        is_garbled = "\ufffd" in text or (plain.regions[0].needs_ocr and not _RULE.search(text))
        is_read = not is_garbled and len(text) >= _LEAST_PAGE_CHARS
        texts[page.page] = _RULE.sub(" ", text) if is_read else page.markdown or None
    return texts


def _office(content: bytes, suffix: str) -> Document:
    import anydoc

    try:
        form = anydoc.format_from_bytes(content) or anydoc.format_from_extension(suffix)
        if form == "pdf":
            return _pdf(content)
        text = anydoc.to_markdown_bytes(content, form, ocr="reject")
        return Document(_INNER_LINK.sub(r"\1", _CONTENTS_ENTRY.sub("", text)))
    except anydoc.EncryptedError:
        return LOCKED
    except anydoc.ResourceLimitError as error:
        return refused("too_large", f"The file unpacks to more than is read ({error.limit}). Split it.")
    except anydoc.ConvertError as error:
        return _damaged(error)
