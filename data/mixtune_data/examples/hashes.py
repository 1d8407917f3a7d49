"""The two hashes of a row: one decides whether it is held out, and one whether it repeats another."""

import hashlib
import json
import unicodedata
from collections.abc import Sequence

from mixtune_data.rows.content import Conversation, Passage, Preference, Shape, TokenIds
from mixtune_data.rows.messages import Message


def row_hashes(shapes: Sequence[Shape]) -> tuple[int, int]:
    """The hash of all that precedes the row's last answer (of plain text: all of it), and the hash of the whole row.

    Stored runs name their held-out rows by the first, so it must never change.
    """
    parts = [_question_and_rest(shape) for shape in shapes]
    digest = hashlib.blake2b(unicodedata.normalize("NFC", parts[0][0]).encode(), digest_size=8)
    key = digest.digest()
    digest.update((parts[0][1] + "".join(question + rest for question, rest in parts[1:])).encode())
    return int.from_bytes(key, "little"), int.from_bytes(digest.digest(), "little")


def _question_and_rest(shape: Shape, answer: int = -1) -> tuple[str, str]:
    match shape:
        case Passage(text=text, answer_start=start):
            return text[: start or None].strip(), text[start:] * bool(start)
        case TokenIds(ids=ids, trained=trained):
            start = max((at for at in range(1, len(ids)) if trained[at] and not trained[at - 1]), default=len(ids))
            return str(ids[:start]), str(ids[start:])
        case Preference(sides=sides, good=good):
            parts = [_question_and_rest(side, answer=0) for side in sides]
            return parts[0][0], "\0".join([*(rest for _, rest in parts), str(good)])
        case Conversation(messages=messages):
            start = [index for index, message in enumerate(messages) if message.is_answer][answer]
            extras = [
                json.dumps(one, ensure_ascii=False, default=str) for one in (shape.tools, shape.template_args) if one
            ]
            return _spelled(messages[:start]), _spelled(messages[start:]) + "".join(extras)


def _spelled(messages: Sequence[Message]) -> str:
    parts = []
    for message in messages:
        parts += [message.role, message.content.strip(), message.reasoning, message.name or ""]
        parts += [json.dumps([call.name, call.arguments, call.id], ensure_ascii=False) for call in message.calls]
    return "\0".join(parts)


def group_key(column: str, value: str) -> int:
    """Stands for the first of `row_hashes` in a source with `group_by`, and must never change either."""
    return int.from_bytes(hashlib.blake2b(f"{column}\0{value}".encode(), digest_size=8).digest(), "little")
