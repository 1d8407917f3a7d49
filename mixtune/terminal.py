"""Users' text on a terminal, or in a file that may be printed on one."""

_CONTROLS = (*range(0x0A), *range(0x0B, 0x20), *range(0x7F, 0xA0))
_REORDERING = (*range(0x202A, 0x202F), *range(0x2066, 0x206A))
_SURROGATES = range(0xD800, 0xE000)
_ESCAPES = {code: f"\\x{code:02x}" for code in _CONTROLS} | {
    code: f"\\u{code:04x}" for code in (*_REORDERING, *_SURROGATES)
}


def printable(text: str) -> str:
    """`text` without the power to steer a terminal: control characters but the newline are written as escapes."""
    return text.translate(_ESCAPES)
