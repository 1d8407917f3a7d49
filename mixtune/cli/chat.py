"""`mixtune chat`: try a result."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Annotated

import typer

from mixtune.errors import UserError
from mixtune.terminal import printable


def chat(
    run: Annotated[
        str, typer.Argument(help="A run's folder or URL, an export, any other model, or job:ID on the service.")
    ],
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
    if run.startswith(("job:", "job-")) and not os.path.exists(run):
        if raw or trust_remote_code or factory:
            raise UserError("--raw, --trust-remote-code and --factory work only on this machine. Download the model.")
        _talk_to_service(f"job:{run.removeprefix('job:')}", system, max_tokens, temperature)
        return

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

    from mixtune.cluster.gpus import unused_gpu
    from mixtune_trainers.export.chat import Chat, LanguageModel

    conversation = Chat(LanguageModel.load(model), system, max_tokens, temperature, raw)
    if conversation.model.step.device.type == "cpu" and unused_gpu():
        print("Answering on the CPU: PyTorch cannot use this machine's GPU. Run `mixtune doctor`.", file=sys.stderr)
    _talk(conversation.reply, lambda: conversation.turns.clear())


def _talk_to_service(model: str, system: str | None, max_tokens: int, temperature: float) -> None:
    from mixtune.client import Client

    opening = [{"role": "system", "content": system}] if system else []
    turns: list[dict[str, str]] = []

    def reply(message: str) -> Iterator[str]:
        question, answer = {"role": "user", "content": message}, ""
        for piece in client.chat(model, [*opening, *turns, question], max_tokens=max_tokens, temperature=temperature):
            answer += piece
            yield piece
        turns.extend([question, {"role": "assistant", "content": answer}])

    with Client() as client:
        _talk(reply, turns.clear)


def _talk(reply: Callable[[str], Iterator[str]], clear: Callable[[], None]) -> None:
    for message in _messages():
        if message.strip() == "/clear":
            clear()
        elif message.strip():
            _show(reply(message))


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
