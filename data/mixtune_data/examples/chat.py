"""The trained spans of a conversation, for any chat template.

An answer starts where the template's generation prompt ends, since from there on the model must write it, and ends
with the token that closes the turn. Both are learned by rendering a few probe conversations.
"""

import bisect
import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, Literal, NamedTuple

from mixtune_data.examples.codec import Codec, Escaper, Span
from mixtune_data.examples.rendering import (
    INLINE_REASONING,
    OwnText,
    Renderer,
    Rendering,
    Setting,
    Style,
    TemplateRefusedError,
    with_call_ids,
)
from mixtune_data.rows.content import Conversation
from mixtune_data.rows.messages import Message
from mixtune_data.rows.record import SkippedRowError
from mixtune_data.rows.tools import ToolCall

_TAG = r"<[^<>\s]+>|\[/?[A-Z_]+\]"
_QUESTION, _ANSWER = Message("user", "Question"), Message("assistant", "Answer")
_CALL = Message("assistant", "", calls=(ToolCall("look_up", {"word": "one"}),))
_TOOL = {
    "type": "function",
    "function": {
        "name": "define_word",
        "description": "Defines a word.",
        "parameters": {"type": "object", "properties": {"word": {"type": "string", "description": "A word."}}},
    },
}
_PLAIN, _WITH_TOOL = Setting(), Setting([_TOOL])
_THOUGHT_END = re.compile(r".*</(?:\w+:)?think>\s*", re.DOTALL)
_NEAR_MESSAGES = 16
_ADVICE = "Give a template that supports such rows in model.chat_template."


class RenderedChat(NamedTuple):
    text: str
    spans: list[Span]
    notes: list[str]
    """What the user should know about this row, as keys of `survey.warnings`."""


class ChatTemplate:
    def __init__(self, codec: Codec) -> None:
        self._renderer = Renderer(codec.facts)
        self._known_stops = {name for name, token in codec.added_ids.items() if token in codec.facts.model_stop_ids}
        named = [name for name in codec.special if name.strip() and not re.fullmatch(_TAG, name)]
        self._tags = re.compile("|".join([_TAG, *map(re.escape, sorted(named, key=len, reverse=True))]))
        self._style = Style()
        self._prompt_tail = ""
        """What the generation prompt adds after a user's text."""
        self._header = ""
        """The end of that, which only the generation prompt writes."""
        self._call_closer: str | None = None
        self._shows_tools = self._needs_reasoning_field = self._ends_at_next_turn = False
        self.drops_earlier_reasoning = False
        """It prints the reasoning of the latest exchange alone."""
        self.closers: list[str] = []
        """The tokens that end an answer; the first ends a conversation's last."""
        structure = self._probe()
        # Some tokenizers do not flag their role tokens as special. Reasoning tags are the model's own to write.
        control = codec.special | {
            name for name in codec.added_ids if name in structure and "think" not in name.lower()
        }
        self._escape = Escaper(control)
        self._escape_answer = Escaper(name for name in control if "think" not in name.lower())

    def render(self, conversation: Conversation, version: int) -> RenderedChat:
        """`version` is the plan's. Version 1 trains think tags wherever they stand, and adds no closing token."""
        rendering, messages, setting, style = self._rendered(conversation, version)
        if self._ends_at_next_turn and version > 1 and messages[-1].is_answer and not messages[-1].calls:
            rendering = rendering._replace(text=rendering.text + self.closers[0])
        spans, all_closed = self._answer_spans(rendering, messages, setting, style, version)
        remarks = {
            "no_end_of_turn": not all_closed,
            "reasoning_dropped": any(one.place is None and messages[one.message].is_answer for one in rendering.pieces),
            "system_in_user": style.system_in_user,
            "tools_dropped": setting.tools and not self._shows_tools,
        }
        notes = [note for note, applies in remarks.items() if applies]
        return RenderedChat(rendering.text, _without(spans, _context(rendering, messages)), notes)

    def prompt(self, conversation: Conversation, version: int) -> str:
        """The text after which the model writes its next answer."""
        _, messages, setting, style = self._rendered(conversation, version)
        return self._renderer.render(messages, setting, style, prompt=True).text

    def _rendered(self, conversation: Conversation, version: int) -> tuple[Rendering, list[Message], Setting, Style]:
        messages = conversation.messages
        if self._needs_reasoning_field and version > 1:
            messages = [_with_reasoning_field(message) for message in messages]
        messages = [self._escaped(message) for message in messages]
        setting = Setting(
            *(_escaped_value(one, self._escape) for one in (conversation.tools, conversation.template_args))
        )
        try:
            rendering, style = self._render_faithfully(messages, setting)
        except TemplateRefusedError as error:
            raise SkippedRowError(
                "template_refused", f"The chat template cannot render the row: {error}. {_ADVICE}"
            ) from None
        return rendering, messages, setting, style

    def _escaped(self, message: Message) -> Message:
        escape = self._escape_answer if message.role == "assistant" else self._escape
        calls = tuple(
            ToolCall(escape(c.name), _escaped_value(c.arguments, escape), c.id and escape(c.id)) for c in message.calls
        )
        name, call_id = message.name and escape(message.name), message.call_id and escape(message.call_id)
        names = [found.start() for found in escape.starts.finditer(message.content)] if message.masked else []
        masked = tuple(
            (low + bisect.bisect_left(names, low), high + bisect.bisect_left(names, high))
            for low, high in message.masked
        )
        return Message(
            message.role,
            escape(message.content),
            escape(message.reasoning),
            calls,
            name,
            call_id,
            message.context_only,
            masked,
        )

    def _render_faithfully(self, messages: Sequence[Message], setting: Setting) -> tuple[Rendering, Style]:
        """In the first style in which the template drops nothing but reasoning."""
        failures, omission = [], None
        for style in self._styles(messages):
            try:
                rendering = self._renderer.render(messages, setting, style)
            except TemplateRefusedError as error:
                failures.append(error)
                continue
            if (omission := _omission(rendering, messages)) is None:
                return rendering, style
        # A missing attribute only says that this style was the wrong one.
        raise TemplateRefusedError(omission) if omission else min(failures, key=lambda e: "no attribute" in str(e))

    def _styles(self, messages: Sequence[Message]) -> Iterator[Style]:
        yield self._style
        has_calls = any(message.calls for message in messages)
        system = (False, True) if any(message.role == "system" for message in messages) else (False,)
        either = (False, True) if has_calls else (False,)
        empty: list[Literal["absent", "empty", "null"]] = ["absent", "empty", "null"] if has_calls else ["absent"]
        for in_user, ids, as_text, content in itertools.islice(
            itertools.product(system, either, either, empty), 1, None
        ):
            yield replace(
                self._style, system_in_user=in_user, call_ids=ids, arguments_as_text=as_text, empty_content=content
            )

    def _answer_spans(
        self, rendering: Rendering, messages: list[Message], setting: Setting, style: Style, version: int
    ) -> tuple[list[Span], bool]:
        """The spans, and whether all end with a closing token."""
        text, spans, all_closed = rendering.text, [], True
        own: dict[int, list[Span]] = {}
        for piece in rendering.pieces:
            if piece.place:
                own.setdefault(piece.message, []).append(piece.place)
        starts, ends = (sorted(place[side] for places in own.values() for place in places) for side in (0, 1))
        numbered = with_call_ids(messages) if style.call_ids else messages
        prompted: dict[tuple[str, str], int] = {}
        question = None
        for index, message in enumerate(messages):
            question = index if message.role == "user" else question
            if not message.is_answer:
                continue
            first, last = min(own[index])[0], max(own[index])[1]
            anchor = ends[before - 1] if (before := bisect.bisect_right(ends, first)) else 0
            limit = starts[after] if (after := bisect.bisect_left(starts, last)) < len(starts) else len(text)
            lead = text[anchor:first].lstrip()
            if (key := (messages[index - 1].role if anchor else "", lead)) not in prompted:
                earlier = _near(numbered, question, index)
                prompted[key] = self._prompted_length(lead, earlier, setting, replace(style, call_ids=False))
            start = first - len(lead) + prompted[key]
            # An empty block that the template wrote would teach the model not to reason.
            if version > 1 and "think>" not in message.content and (empty := _THOUGHT_END.match(text, start, first)):
                start = empty.end()
            end = self._closer_end(text, last, limit, bool(message.calls))
            all_closed &= end is not None
            if end is None and (limit == len(text) or not message.calls):
                end = len(text.rstrip()) if limit == len(text) else last
            spans.append((start, end or limit))
        return spans, all_closed

    def _prompted_length(self, lead: str, earlier: list[Message], setting: Setting, style: Style) -> int:
        """How much of `lead`, which the template wrote before an answer, the model is given and does not write."""
        prompt = self._prompt_tail
        if earlier and earlier[-1].role == "user" and prompt and lead.startswith(prompt) and not setting.arguments:
            return len(prompt)
        if not any(message.role == "user" for message in earlier):
            # The lead may hold the template's own system prompt, which no generation prompt ends like.
            header = next((one for one in (self._header, self._header.partition("<think>")[0]) if one in lead), "")
            return lead.rindex(header) + len(header)
        try:
            prompt = _tail(self._renderer.render(earlier, setting, style, prompt=True)).lstrip()
        except TemplateRefusedError:
            prompt = lead
        return self._shared_length(lead, prompt)

    def _shared_length(self, lead: str, prompt: str) -> int:
        """How much of the text before an answer the generation prompt has too, without ending inside a tag."""
        if lead.startswith(prompt):
            return len(prompt)
        shared = next((at for at, pair in enumerate(zip(lead, prompt, strict=False)) if pair[0] != pair[1]), len(lead))
        return next((tag.start() for tag in self._tags.finditer(prompt) if tag.start() < shared < tag.end()), shared)

    def _closer_end(self, text: str, start: int, limit: int, has_calls: bool) -> int | None:
        tags = list(self._tags.finditer(text, start, limit))
        ends = [tag.end() for tag in tags if tag[0] in self.closers]
        ends += [tag.end() for tag in tags if has_calls and tag[0] == self._call_closer]
        return ends[0] if ends else None

    def _probe(self) -> str:
        """Learns how this template frames a turn. Returns a sample of its structure."""
        for style in (Style(), Style(content_in_parts=True), Style()):
            self._style = style
            with suppress(TemplateRefusedError):
                talk = self._render_faithfully([_QUESTION, _ANSWER, _QUESTION, _ANSWER], _PLAIN)[0]
                self._prompt_tail = _tail(self._renderer.render([_QUESTION], _PLAIN, style, prompt=True)).lstrip()
                closing = _tail(self._renderer.render([_QUESTION], _PLAIN, style)).lstrip()
                self._header = self._prompt_tail.removeprefix(closing)
                break
        else:
            return ""
        between = talk.text[_end_of(talk.pieces[1]) : _end_of(talk.pieces[2])]
        self.closers = self._find_closers(self._tags.findall(_tail(talk)), self._tags.findall(between))
        self._ends_at_next_turn = bool(self.closers) and not self._tags.findall(_tail(talk))
        with suppress(TemplateRefusedError):
            after_call = self._tags.findall(_tail(self._render_faithfully([_QUESTION, _CALL], _WITH_TOOL)[0]))
            if after_call and not set(after_call) & set(self.closers):
                self._call_closer = next((tag for tag in after_call if tag in self._known_stops), after_call[-1])
        with suppress(TemplateRefusedError):
            self._shows_tools = "define_word" in self._render_faithfully([_QUESTION, _ANSWER], _WITH_TOOL)[0].text
        with suppress(TemplateRefusedError):
            answers = (replace(_ANSWER, reasoning="Thought"), replace(_ANSWER, content="<think>Thought</think>Answer"))
            in_field, inline = (self._render_faithfully([_QUESTION, answer], _PLAIN)[0].text for answer in answers)
            self._needs_reasoning_field = "Thought" in in_field and "".join(in_field.split()) != "".join(inline.split())
            earlier = self._render_faithfully([_QUESTION, answers[0], _QUESTION, _ANSWER], _PLAIN)[0].text
            self.drops_earlier_reasoning = "Thought" in in_field and "Thought" not in earlier
        return talk.text

    def _find_closers(self, after_last: list[str], after_earlier: list[str]) -> list[str]:
        """From the tags that follow a conversation's last answer, and those that follow an earlier one."""
        shared = [
            ours
            for ours, _ in itertools.takewhile(
                lambda pair: pair[0] == pair[1], zip(after_last, after_earlier, strict=False)
            )
        ]
        if shared:
            stops = [tag for tag in shared if tag in self._known_stops]
            like_the_users = [tag for tag in self._tags.findall(self._prompt_tail)[:1] if tag in shared]
            return [*stops, *like_the_users, shared[-1]][:1]
        if after_last:
            return [after_last[0], *after_earlier[:1]]
        # No closing token: the model stops by starting the user's turn.
        return [tag for tag in after_earlier[:1] if tag in self._known_stops]


def _omission(rendering: Rendering, messages: Sequence[Message]) -> str | None:
    placed = {piece.message for piece in rendering.pieces if piece.place}
    for piece in rendering.pieces:
        if piece.place is None and piece.kind == "call":
            return "it leaves out tool calls"
        if piece.place is None and (piece.kind == "content" or piece.message not in placed):
            return f"it leaves out the text of the {messages[piece.message].role} in message {piece.message + 1}"
    if any(message.is_answer and index not in placed for index, message in enumerate(messages)):
        return "an answer has no text"
    return None


def _end_of(piece: OwnText) -> int:
    return piece.place[1] if piece.place else 0


def _tail(rendering: Rendering) -> str:
    """What the template wrote after the last of the messages' own text."""
    return rendering.text[max(map(_end_of, rendering.pieces), default=0) :]


def _escaped_value(value: Any, escape: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {escape(key): _escaped_value(inner, escape) for key, inner in value.items()}
    if isinstance(value, list):
        return [_escaped_value(inner, escape) for inner in value]
    return escape(value) if isinstance(value, str) else value


def _with_reasoning_field(message: Message) -> Message:
    is_inline = (
        message.role == "assistant" and "</think>" in message.content and not (message.reasoning or message.masked)
    )
    if is_inline and (parts := INLINE_REASONING.fullmatch(message.content)):
        return replace(message, reasoning=parts[2].strip(), content=parts[4].lstrip())
    return message


def _near(messages: list[Message], question: int | None, index: int) -> list[Message]:
    """Enough of what precedes an answer to render its generation prompt, at a cost that does not grow with the chat."""
    start = index - 1
    while start > 0 and messages[start].role == "tool":
        start -= 1
    if index <= _NEAR_MESSAGES or question is None:
        return messages[max(index - _NEAR_MESSAGES, 0) : index]
    system = [message for message in messages[:1] if message.role == "system"]
    return [*system, messages[question], *messages[max(start, question + 1) : index]]


def _context(rendering: Rendering, messages: Sequence[Message]) -> list[Span]:
    """The places that are not trained even inside an answer's turn, where some templates put a tool's reply."""
    places = []
    for piece in rendering.pieces:
        message = messages[piece.message]
        if piece.place and not message.is_answer:
            places.append(piece.place)
        elif piece.place and piece.kind == "content":
            origin = piece.place[1] - len(message.content.rstrip())
            places += [(origin + low, min(origin + high, piece.place[1])) for low, high in message.masked]
    return sorted(place for place in places if place[0] < place[1])


def _without(spans: list[Span], holes: list[Span]) -> list[Span]:
    """`holes` are in order, and apart."""
    kept = []
    for start, end in spans:
        inside = slice(bisect.bisect_right(holes, start, key=lambda hole: hole[1]), bisect.bisect_left(holes, (end,)))
        for low, high in holes[inside]:
            kept.append((start, low))
            start = high
        kept.append((start, end))
    return [(start, end) for start, end in kept if start < end]
