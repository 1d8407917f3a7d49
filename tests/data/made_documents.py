"""Documents of each kind, made by other libraries than those that read them."""

import io
import zipfile

from fpdf import FPDF
from PIL import Image

ROWS = [["Model", "Weight", "Price"], ["Tern", "12 kg", "340"], ["Gull", "15 kg", "410"], ["Skua", "19 kg", "520"]]


def sentences(first, count):
    return " ".join(f"Sentence s{n} tells of the river and of the mill beside it." for n in range(first, first + count))


class _Manual(FPDF):
    def header(self):
        self.set_font("helvetica", size=9)
        self.cell(0, 5, "Harbour Works staff manual", new_x="LMARGIN", new_y="NEXT")
        self.ln(8)

    def footer(self):
        self.set_y(-15)
        self.set_font("helvetica", size=9)
        self.cell(0, 5, f"Confidential, sheet {self.page_no()}", align="C")


def manual_pdf(first=0, count=200, columns=2, password=None):
    """With a heading, a list, a table, and `count` numbered sentences in columns under a running header."""
    pdf = _Manual()
    if password is not None:
        pdf.set_encryption(owner_password="owner", user_password=password)
    pdf.add_page()
    pdf.set_font("helvetica", "B", 22)
    pdf.cell(0, 14, "Boats for hire", new_x="LMARGIN", new_y="NEXT")
    pdf.set_font("helvetica", size=11)
    pdf.multi_cell(0, 6, "Bring these things when you come to the pier:\n- a life jacket\n- a dry bag")
    pdf.ln(6)
    with pdf.table(ROWS):
        pass
    pdf.add_page()
    with pdf.text_columns(ncols=columns, gutter=12, text_align="J") as text:
        text.write(sentences(first, count))
    return bytes(pdf.output())


def scanned_pdf(*pages):
    """A page is `text`, a `scan`, or a scan with the invisible text that `ocr` gives it."""
    pdf = FPDF()
    pdf.set_font("helvetica", size=11)
    for number, kind in enumerate(pages):
        pdf.add_page()
        if kind != "text":
            pdf.image(Image.new("L", (1240, 1754), 230), 0, 0, pdf.w, pdf.h)
        if kind != "scan":
            with pdf.local_context(text_mode="INVISIBLE" if kind == "ocr" else "FILL"):
                pdf.multi_cell(0, 6, sentences(30 * number, 30))
    return bytes(pdf.output())


def docx():
    from docx import Document

    document = Document()
    document.sections[0].header.paragraphs[0].text = "Harbour Works staff manual"
    document.add_heading("Boats for hire")
    for item in ("a life jacket", "a dry bag"):
        document.add_paragraph(item, style="List Bullet")
    _fill(document.add_table(len(ROWS), 3))
    document.add_paragraph(sentences(0, 5))
    document.save(saved := io.BytesIO())
    return saved.getvalue()


def pptx():
    from pptx import Presentation

    deck = Presentation()
    first, second, third = (deck.slides.add_slide(deck.slide_layouts[layout]) for layout in (1, 6, 1))
    first.shapes.title.text, first.placeholders[1].text = "Boats for hire", "a life jacket\na dry bag"
    _fill(second.shapes.add_table(len(ROWS), 3, 0, 0, 5_000_000, 2_000_000).table)
    third.placeholders[1].text = sentences(0, 5)
    deck.save(saved := io.BytesIO())
    return saved.getvalue()


def _fill(table):
    for row, cells in enumerate(ROWS):
        for column, text in enumerate(cells):
            table.cell(row, column).text = text


_BODY = (
    "<h1>Boats for hire</h1><ul><li>a life jacket</li><li>a dry bag</li></ul><table>"
    + "".join(f"<tr><td>{'</td><td>'.join(cells)}</td></tr>" for cells in ROWS)
    + f"</table><p>{sentences(0, 5)}</p>"
)


def html():
    menu = "".join(f'<li><a href="/{n}">Harbour Works {n}</a></li>' for n in "abc")
    top = f"<header>Harbour Works</header><nav>Harbour Works</nav><div><ul>{menu}</ul></div>"
    end = '<div class="footer">Confidential</div><script>let sheet = 1</script>'
    return f"<!doctype html><html><head><title>Harbour Works</title></head><body>{top}{_BODY}{end}</body>".encode()


def epub():
    rootfile = '<rootfile full-path="book.opf" media-type="application/oebps-package+xml"/>'
    container = '<container version="1.0" xmlns="urn:oasis:names:tc:opendocument:xmlns:container">'
    item = '<item id="one" href="one.xhtml" media-type="application/xhtml+xml"/>'
    package = '<package version="3.0" xmlns="http://www.idpf.org/2007/opf">'
    return zipped(
        {
            "mimetype": "application/epub+zip",
            "META-INF/container.xml": f"{container}<rootfiles>{rootfile}</rootfiles></container>",
            "book.opf": f'{package}<manifest>{item}</manifest><spine><itemref idref="one"/></spine></package>',
            "one.xhtml": f'<html xmlns="http://www.w3.org/1999/xhtml"><body>{_BODY}</body></html>',
        }
    )


def zipped(files):
    with zipfile.ZipFile(packed := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return packed.getvalue()
