"""From a request's messages to tokens, by the code that reads and renders a row for training."""

from dataclasses import dataclass
from typing import NamedTuple, Self

from mixtune.errors import UserError
from mixtune.runs.chat import ChatTask, Served
from mixtune.runs.folder import RunFolder
from mixtune.runs.storage import Location
from mixtune.spec import SourceSpec
from mixtune_data.examples.codec import Marked
from mixtune_data.examples.encoder import Encoder
from mixtune_data.examples.rendering import TemplateRefusedError
from mixtune_data.rows.content import Conversation
from mixtune_data.rows.flags import SpareKeys
from mixtune_data.rows.messages import Message, as_context, parse_messages, with_tool_names
from mixtune_data.rows.record import SkippedRowError
from mixtune_data.rows.tools import parse_tools
from mixtune_data.store import load_encoder, load_plan
from mixtune_data.tokenizer import encoder_of, load_tokenizer
from mixtune_trainers.answers.questions import Wording

_VERSION = 2
_ANY_SOURCE = SourceSpec(path="messages")


class Prompt(NamedTuple):
    tokens: list[int]
    spaces: str
    """At the end of the text. In training they were part of the answer's first token, so the model writes them."""
    continues_text: bool


@dataclass(frozen=True)
class Prompter:
    encoder: Encoder
    wording: Wording
    chat: bool
    """Without a template and without conversations in its data, a model only ever saw plain text."""
    system: str | None = None

    @classmethod
    def of(cls, served: Served) -> Self:
        if served.run is not None:
            run = RunFolder(Location(served.run))
            plan = load_plan(run)
            chat = plan.tokenizer.has_template or any(source.chat for source in plan.sources)
            return cls(load_encoder(plan, run), Wording.of_run(run, plan), chat, plan.system_prompt)
        tokenizer = load_tokenizer(served.model)
        encoder = encoder_of(tokenizer, served.model)
        chat, ids = encoder.facts.has_template, encoder.codec.added_ids
        stops = [*(ids[one] for one in encoder.chat.closers[:1] if one in ids), *encoder.facts.model_stop_ids]
        return cls(encoder, Wording(tokenizer, chat=chat, stops=stops), chat)

    def prompt(self, task: ChatTask) -> Prompt:
        try:
            messages = as_context(parse_messages(task.messages, SpareKeys(_ANY_SOURCE, _VERSION)))
            text = self._rendered(messages, task) if self.chat else self._plain(messages, task)
        except SkippedRowError as error:
            raise UserError(error.detail.replace("the row", "these messages"), "messages") from None
        except TemplateRefusedError as error:
            raise UserError(f"The chat template cannot ask for an answer here: {error}.", "messages") from None
        kept = text.rstrip(" ")
        (encoded,) = self.encoder.codec.encode([Marked(kept, None)])
        prefix = self.encoder.facts.prefix_ids
        tokens = [*(() if self.chat or encoded.starts_with(prefix) else prefix), *encoded.ids.tolist()]
        if not tokens:
            raise UserError("The messages hold no text.", "messages")
        return Prompt(tokens, text[len(kept) :], not self.chat)

    def _rendered(self, messages: list[Message], task: ChatTask) -> str:
        messages = [message for message in messages if message.role != "system" or message.content.strip()]
        if self.system and not any(message.role == "system" for message in messages):
            messages.insert(0, Message("system", self.system))
        conversation = Conversation("chat", with_tool_names(messages), parse_tools(task.tools), task.template_args)
        return self.encoder.chat.prompt(conversation, _VERSION)

    def _plain(self, messages: list[Message], task: ChatTask) -> str:
        if task.tools:
            raise UserError("This model has no chat template, so it cannot be given tools.", "tools")
        return "\n".join(self.encoder.codec.escape(message.content) for message in messages)
