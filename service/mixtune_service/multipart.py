"""A multipart form as an iterator of parts, each read as it arrives. Starlette's own parser spools to disk first."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header

from mixtune.errors import UserError
from mixtune_service.refusals import UnsupportedMediaType

_MAX_PARTS = 8
_MAX_TEXT_BYTES = 1000


@dataclass(frozen=True)
class FormPart:
    name: str
    filename: str | None
    content: Iterator[bytes]

    def short_text(self) -> str:
        text = b""
        for piece in self.content:
            text += piece
            if len(text) > _MAX_TEXT_BYTES:
                raise UserError(f"The form field {self.name} is too long.", self.name)
        return text.decode(errors="replace")


def read_parts(content_type: str, body: Iterable[bytes]) -> Iterator[FormPart]:
    kind, options = parse_options_header(content_type)
    if kind != b"multipart/form-data" or not options.get(b"boundary"):
        raise UnsupportedMediaType("Send multipart/form-data. With curl, that is -F file=@data.jsonl.", "file")
    pieces = _FormReader().pieces(options[b"boundary"], body)
    for (index, disposition), of_part in itertools.groupby(pieces, key=lambda piece: piece[:2]):
        if index > _MAX_PARTS:
            raise UserError("The form has too many fields. Send file and purpose.")
        names = {key: value.decode(errors="replace") for key, value in parse_options_header(disposition)[1].items()}
        yield FormPart(names.get(b"name", ""), names.get(b"filename"), (piece[2] for piece in of_part))


class _FormReader:
    """Turns the parser's callbacks into (part number, its Content-Disposition, some of its bytes)."""

    def __init__(self) -> None:
        self._ready: list[tuple[int, bytes, bytes]] = []
        self._index = 0
        self._header = self._value = self._disposition = b""
        self._ended = False

    def pieces(self, boundary: bytes, body: Iterable[bytes]) -> Iterator[tuple[int, bytes, bytes]]:
        try:
            parser = MultipartParser(
                boundary,
                {
                    "on_part_begin": self._on_part_begin,
                    "on_header_field": self._on_header_field,
                    "on_header_value": self._on_header_value,
                    "on_header_end": self._on_header_end,
                    "on_headers_finished": lambda: self._on_part_data(b"", 0, 0),
                    "on_part_data": self._on_part_data,
                    "on_end": self._on_end,
                },
            )
            for chunk in body:
                parser.write(chunk)
                yield from self._ready
                self._ready.clear()
        except FormParserError as error:
            raise UserError(f"The body is not a valid multipart form: {error}.", "file") from None
        if not self._ended:
            raise UserError("The upload broke off before its end, or is no multipart form. Send it again.", "file")

    def _on_part_begin(self) -> None:
        self._index += 1
        self._disposition = b""

    def _on_header_field(self, chunk: bytes, start: int, end: int) -> None:
        self._header += chunk[start:end]

    def _on_header_value(self, chunk: bytes, start: int, end: int) -> None:
        self._value += chunk[start:end]

    def _on_header_end(self) -> None:
        if self._header.lower() == b"content-disposition":
            self._disposition = self._value
        self._header = self._value = b""

    def _on_part_data(self, chunk: bytes, start: int, end: int) -> None:
        self._ready.append((self._index, self._disposition, chunk[start:end]))

    def _on_end(self) -> None:
        self._ended = True
