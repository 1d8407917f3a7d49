"""Text that a chat template has already been applied to, read back into its messages."""

import re

from mixtune_data.rows.messages import SPEAKERS, Message

_ROLE = r"(system|developer|user|assistant|model|tool|ipython)"
_ENDS = (
    r"<\|(?:im_end|eot_id|eom_id|end|return|endoftext|end_of_text)\|>|<end_of_turn>|<eos>|</s>|<｜end▁of▁sentence｜>"
)
_BEGIN = re.compile(r"\s*(?:<s>|<bos>|<\|begin_of_text\|>|<\|startoftext\|>|<｜begin▁of▁sentence｜>)?\s*")
_END = re.compile(rf"(?:{_ENDS}|<s>)\Z")
_HEADERS = tuple(
    re.compile(header)
    for header in (
        rf"<\|im_start\|>{_ROLE}(?:\n|<\|im_sep\|>|\Z)",
        rf"<\|start_header_id\|>{_ROLE}<\|end_header_id\|>",
        rf"<start_of_turn>{_ROLE}(?:\n|\Z)",
        rf"<\|start\|>{_ROLE}(?:(?:<\|channel\|>final)?<\|message\|>|\Z)",
        rf"<\|{_ROLE}\|>",
        r"<｜(User|Assistant)｜>",
        r"(\[/?INST\])",
    )
)
_DIALOGUE = re.compile(r"(?:\A|\n\n)(Human|Assistant):")
_SYSTEM = re.compile(r"<<SYS>>(.*?)<</SYS>>(.*)", re.DOTALL)
_ROLES = SPEAKERS | {"[inst]": "user", "[/inst]": "assistant"}


def formatted_messages(text: str, *, dialogue: bool = False) -> list[Message] | None:
    """None unless the text opens with a turn's header. A last header with nothing after it is left out.

    With `dialogue`, "Human:" and "Assistant:" are headers too. In a corpus they may be just words.
    """
    start = begin.end() if (begin := _BEGIN.match(text)) else 0
    if text[start : start + 1] not in ("<", "[", "H"):
        return None
    text = text[start:]
    header = next((header for header in (*_HEADERS, *[_DIALOGUE] * dialogue) if header.match(text)), None)
    if header is None:
        return None
    parts = header.split(text)[1:]
    messages = [
        Message(_ROLES[role.lower()], without_end(said)) for role, said in zip(parts[::2], parts[1::2], strict=True)
    ]
    if opening := _SYSTEM.fullmatch(messages[0].content):
        messages[:1] = [Message("system", opening[1].strip()), Message("user", opening[2].strip())]
    return messages if messages[-1].content else messages[:-1]


def without_end(text: str) -> str:
    """Without the tokens that close a turn, which the model's own template writes again."""
    end = len(text.rstrip())
    while closer := _END.search(text, max(end - 30, 0), end):
        end = closer.start()
        while end and text[end - 1].isspace():
            end -= 1
    return text[:end].lstrip()
