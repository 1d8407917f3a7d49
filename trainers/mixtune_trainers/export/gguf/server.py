"""A GGUF file in `llama-server`, on a socket that only this user can open, and on the CPU."""

import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx2

from mixtune_trainers.export.gguf.programs import LlamaCpp, ProgramFailed, environment, failure

# The server ends when its stdin closes, so it does not outlive us even if we are killed.
_UNTIL_STDIN_CLOSES = 'exec 3<&0; (read _ <&3; kill -9 $$) & exec "$@" </dev/null'
_LOAD_SECONDS = 1200
_CANDIDATES = (16, 1024, 2**24)


@dataclass(frozen=True)
class Server:
    http: httpx2.Client

    def ask(self, route: str, **body: Any) -> Any:
        response = self.http.post(route, json=body)
        if not response.is_success:
            raise ProgramFailed(f"llama-server answered {response.text[:300]}")
        return response.json()

    def tokens(self, text: str, *, as_prompt: bool) -> list[int]:
        """A prompt gets the BOS token, if the file asks for one."""
        return list(self.ask("/tokenize", content=text, add_special=as_prompt, parse_special=True)["tokens"])

    def prompt_tokens(self, messages: Sequence[dict[str, str]]) -> list[int]:
        return self.tokens(self.ask("/apply-template", messages=messages)["prompt"], as_prompt=True)

    def log_prob(self, context: list[int], target: int, stop: int) -> float:
        """The server scores no prompt, so we ask for one next token at a time; it keeps what came before.

        It is made to pick `stop`, since it gives no figures with a token that is only a part of a character.
        """
        for count in _CANDIDATES:
            answer = self.ask(
                "/completion", prompt=context, n_predict=1, n_probs=count, temperature=0, logit_bias=[[stop, 1e4]]
            )
            for candidate in answer["completion_probabilities"][0]["top_logprobs"]:
                if candidate["id"] == target and candidate["logprob"] is not None:
                    return max(float(candidate["logprob"]), -100.0)  # Below that its probability rounds to 0.
        raise ProgramFailed("the model's output is not finite")


@contextmanager
def serving(llama: LlamaCpp, file: Path, context: int) -> Iterator[Server]:
    from mixtune.cluster.state import usable_cores  # It imports Ray, which `inspect` need not wait for.

    with (
        tempfile.TemporaryDirectory(prefix="mixtune-") as folder,
        tempfile.TemporaryFile("w+", errors="replace") as log,
    ):
        socket = f"{folder}/llama.sock"
        command = [llama.server, "--model", str(file), "--host", socket, "--ctx-size", str(context), "--parallel", "1"]
        command += ["--device", "none", "--fit", "off", "--cache-ram", "0", "--no-warmup", "--offline", "--jinja"]
        command += ["--threads", str(min(usable_cores(), 16))]  # It would count cores that a container may not use.
        transport = httpx2.HTTPTransport(uds=socket)
        with (
            subprocess.Popen(
                ["sh", "-c", _UNTIL_STDIN_CLOSES, "sh", *command],
                env=environment(),
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
            ) as process,
            httpx2.Client(transport=transport, base_url="http://llama", timeout=_LOAD_SECONDS, trust_env=False) as http,
        ):
            try:
                _wait_for_model(http, process)
                yield Server(http)
            except (httpx2.TransportError, ChildProcessError):
                process.communicate()
                log.seek(0)
                raise failure(process.returncode, log) from None


def _wait_for_model(http: httpx2.Client, process: subprocess.Popen[bytes]) -> None:
    deadline = time.monotonic() + _LOAD_SECONDS
    while process.poll() is None:
        with suppress(httpx2.TransportError):
            if http.get("/health").is_success:
                return
        if time.monotonic() > deadline:
            raise ProgramFailed(f"llama-server did not load the model in {_LOAD_SECONDS // 60} minutes")
        time.sleep(0.05)
    raise ChildProcessError
