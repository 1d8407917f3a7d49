"""`mixtune chat`: try a result."""

import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Annotated

import typer

from mixtune.errors import UserError
from mixtune.terminal import printable


def chat(
    run: Annotated[str, typer.Argument(help="A run's folder or URL, an export, or any model to compare with.")],
    system: Annotated[
        str | None, typer.Option(help="A system prompt.", show_default="the one that was trained")
    ] = None,
    max_tokens: Annotated[int, typer.Option(min=1, help="The longest answer.")] = 512,
    temperature: Annotated[float, typer.Option(min=0, help="0 always takes the likeliest token.")] = 0.0,
    raw: Annotated[bool, typer.Option("--raw", help="Continue the text, without the chat template.")] = False,
    trust_remote_code: Annotated[
        bool, typer.Option("--trust-remote-code", help="Run the model's own code. A run remembers this.")
    ] = False,
    factory: Annotated[str | None, typer.Option(help="For an export of your own module. A run remembers this.")] = None,
) -> None:
    """Talk to a tuned model. Each line typed or piped in is one message; /clear starts a new conversation."""
    from mixtune.runs import base_model
    from mixtune.runs.folder import RunFolder
    from mixtune.runs.storage import Location
    from mixtune.spec import ModelSpec

    model = base_model.pin(
        ModelSpec(path=run, trust_remote_code=trust_remote_code).model_copy(update={"factory": factory})
    )
    if model.factory:
        sys.path.append(os.getcwd())
    if system is None and not base_model.on_hub(model) and (folder := RunFolder(Location(run))).holds_run():
        system = next((source.system for source in folder.read_spec().sources if not source.replay), None)

    from mixtune_trainers.export.chat import Chat, LanguageModel

    conversation = Chat(LanguageModel.load(model), system, max_tokens, temperature, raw)
    for message in _messages():
        if message.strip() == "/clear":
            conversation.turns.clear()
        elif message.strip():
            _show(conversation.reply(message))


def _messages() -> Iterator[str]:
    if not sys.stdin.isatty():
        yield from (line.rstrip("\r\n") for line in sys.stdin)
        return
    with suppress(ImportError):
        import readline  # noqa: F401 (gives `input` editing and history)
    print("/clear starts a new conversation, Ctrl-C stops an answer, Ctrl-D leaves.", file=sys.stderr)
    with suppress(EOFError, KeyboardInterrupt):
        while True:
            yield input("> ")
    print()


def _show(answer: Iterator[str]) -> None:
    try:
        for piece in answer:
            print(printable(piece), end="", flush=True)
    except (KeyboardInterrupt, UserError) as error:
        if not sys.stdin.isatty():
            raise
        print(error, end="", file=sys.stderr)
    print()
