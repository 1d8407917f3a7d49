"""Small files that stand for a great deal of text. Each function writes one into a folder and returns its path."""

import gzip
import io
import zipfile

import openpyxl
import pyarrow
import pyarrow.parquet
import zstandard

_MB = 1 << 20
_ROWS = (b'{"text": "' + b"word " * 800 + b'"}\n') * 262  # a megabyte


def _written(path, content):
    path.write_bytes(content)
    return path


def gzip_of_one_line(folder, text_bytes=4 << 30):
    return _written(folder / "line.jsonl.gz", gzip.compress(b"a" * _MB) * (text_bytes // _MB))


def gzip_of_empty_lines(folder, text_bytes=4 << 30):
    return _written(folder / "empty.csv.gz", gzip.compress(b"\n" * _MB) * (text_bytes // _MB))


def zstd_of_equal_rows(folder, text_bytes=4 << 30):
    return _written(folder / "rows.jsonl.zst", zstandard.compress(_ROWS) * (text_bytes // _MB))


def _repeated(text_bytes):
    return pyarrow.DictionaryArray.from_arrays([0] * (text_bytes // 32_000), ["word " * 6400])


def parquet_with_one_text(folder, text_bytes=4 << 30):
    table = pyarrow.table({"text": _repeated(text_bytes)})
    pyarrow.parquet.write_table(table, folder / "rows.parquet", store_schema=False)
    return folder / "rows.parquet"


def arrow_with_one_text(folder, text_bytes=1 << 30):
    table = pyarrow.table({"text": _repeated(text_bytes).cast(pyarrow.dictionary("int8", "string"))})
    with pyarrow.ipc.new_stream(str(folder / "rows.arrow"), table.schema) as writer:
        writer.write(table)
    return folder / "rows.arrow"


def arrow_with_one_packed_batch(folder, text_bytes=1 << 30):
    table = pyarrow.table({"text": pyarrow.repeat("word " * 6400, text_bytes // 32_000)})
    options = pyarrow.ipc.IpcWriteOptions(compression="zstd")
    with pyarrow.ipc.new_file(str(folder / "packed.arrow"), table.schema, options=options) as writer:
        writer.write(table)
    return folder / "packed.arrow"


def _workbook(path, texts, rows):
    """`rows` is the XML below the header."""
    plain = io.BytesIO()
    openpyxl.Workbook().save(plain)
    space = 'xmlns="http://schemas.openxmlformats.org/spreadsheetml/2006/main"'
    strings = "".join(f"<si><t>{text}</t></si>" for text in ("text", *texts))
    header = '<row r="1"><c r="A1" t="s"><v>0</v></c></row>'
    kind = "application/vnd.openxmlformats-officedocument.spreadsheetml.sharedStrings+xml"
    with zipfile.ZipFile(plain) as source:
        parts = {name: source.read(name).decode() for name in source.namelist()}
    parts["xl/sharedStrings.xml"] = f"<sst {space}>{strings}</sst>"
    parts["xl/worksheets/sheet1.xml"] = f"<worksheet {space}><sheetData>{header}{rows}</sheetData></worksheet>"
    if "sharedStrings" not in parts["[Content_Types].xml"]:
        override = f'<Override PartName="/xl/sharedStrings.xml" ContentType="{kind}"/></Types>'
        parts["[Content_Types].xml"] = parts["[Content_Types].xml"].replace("</Types>", override)
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as target:
        for name, content in parts.items():
            target.writestr(name, content)
    return path


def workbook_with_one_text(folder, text_bytes=400 << 20):
    rows = "".join(f'<row r="{n}"><c r="A{n}" t="s"><v>1</v></c></row>' for n in range(2, text_bytes // 32_000))
    return _workbook(folder / "shared.xlsx", ["word " * 6400], rows)


def workbook_with_a_stray_cell(folder):
    """This one is read: it has one row."""
    rows = '<row r="2"><c r="A2" t="s"><v>1</v></c></row><row r="1048576"><c r="XFD1048576"><v>7</v></c></row>'
    return _workbook(folder / "stray.xlsx", ["The only row."], rows)


EXPANDING = [
    gzip_of_one_line,
    gzip_of_empty_lines,
    zstd_of_equal_rows,
    parquet_with_one_text,
    arrow_with_one_text,
    arrow_with_one_packed_batch,
    workbook_with_one_text,
]
