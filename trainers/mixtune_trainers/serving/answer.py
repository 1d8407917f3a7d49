"""One answer as it grows: which of its text can be sent, and when it ends."""

import json
import re
from collections.abc import Iterable
from contextlib import suppress

from mixtune.runs.chat import Call, ChatTask, Piece
from mixtune_trainers.answers.questions import Wording
from mixtune_trainers.metrics.tool_calls import written_calls
from mixtune_trainers.serving.prompts import Prompt

_MAY_OPEN_CALL = re.compile(r"[<{\[`]")
_OPENS_CALL = re.compile(
    r'<[^<>\s]*(?:tool|function|call|channel|python|invoke|action)|\[TOOL_CALLS|(?:```\w*\s*)?(?:\[\s*)?\{\s*"|\[\w+\(',
    re.IGNORECASE,
)


class Answer:
    def __init__(self, task: ChatTask, prompt: Prompt, wording: Wording, max_tokens: int) -> None:
        self.prompt, self.max_tokens = prompt, max_tokens
        self.tokens: list[int] = []
        self._task, self._wording = task, wording
        self._sent = 0

    def add(self, token: int) -> Piece:
        """Text is held back for as long as it may turn out to be a stop string, half a character, or a tool call."""
        self.tokens.append(token)
        has_ended = token in self._wording.stops
        before = self.prompt.tokens if self.prompt.continues_text else ()
        text = self._wording.text(self.tokens[:-1] if has_ended else self.tokens, before)
        text, stops = text.removeprefix(self.prompt.spaces), self._task.sampling.stop
        if found := [at for stop in stops if (at := text.find(stop)) >= 0]:
            text, has_ended = text[: min(found)], True
        if has_ended or len(self.tokens) >= self.max_tokens:
            return self._last(text, has_ended)
        text = text.rstrip("\ufffd")
        text = text[: len(text) - _begun(text, stops)]
        if self._task.tools:
            text = _MAY_OPEN_CALL.split(text, maxsplit=1)[0].rstrip()
        return self._piece(text)

    def _last(self, text: str, has_ended: bool) -> Piece:
        calls = self._calls(text) if self._task.tools and has_ended else ()
        if calls:
            thought = end + len("</think>") if (end := text.rfind("</think>")) >= 0 else 0
            opening = _OPENS_CALL.search(text, thought)
            text = text[: opening.start() if opening else thought].rstrip()
        finish = "tool_calls" if calls else "stop" if has_ended else "length"
        return self._piece(text).model_copy(update={"calls": calls, "finish": finish})

    def _calls(self, text: str) -> tuple[Call, ...]:
        """What names no tool of the request stays text, and so does a call that is only quoted."""
        offered = {tool["function"]["name"]: tool["function"] for tool in self._task.tools}

        def is_text(tool: str, argument: str) -> bool:
            with suppress(LookupError, TypeError):
                return offered[tool]["parameters"]["properties"][argument]["type"] in ("string", ["string", "null"])
            return False

        written, said = written_calls(text, is_text), text.rpartition("</think>")[2].rstrip()
        if not said.endswith(tuple("}])>`")) or said.count("<tool_call>") > len(written):
            return ()
        if not all(name in offered and isinstance(arguments, dict) for name, arguments in written):
            return ()
        return tuple(
            Call(name=name, arguments=json.dumps(arguments, default=str))
            for name, arguments in written[: self._task.most_calls]
        )

    def _piece(self, text: str) -> Piece:
        new, self._sent = text[self._sent :], max(len(text), self._sent)
        return Piece(text=new, prompt_tokens=len(self.prompt.tokens), completion_tokens=len(self.tokens))


def _begun(text: str, stops: Iterable[str]) -> int:
    """How many characters at the end of `text` begin one of `stops`."""
    return max((size for stop in stops for size in range(1, len(stop)) if text.endswith(stop[:size])), default=0)
