"""How many more tokens a second do eight clients on two adapters get than one, and are the answers their own?

Starts a real `mixtune serve` on two jobs whose LoRA weights are random, and asks through OpenAI's SDK.

    python -m benchmarks.chat [--model HuggingFaceTB/SmolLM2-135M-Instruct]
"""

import argparse
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai

from tests.service.chat.site import ChatSite
from tests.support.programs import wait_until
from tests.support.service import ServiceProcess

TOPICS = ("rivers", "bread", "the moon", "chess", "bees", "glass", "trains", "sleep")
TOKENS = 128


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        site = ChatSite(Path(folder), args.model, by=0.01)
        jobs = [site.finished(seed=seed) for seed in (1, 2)]
        site.close()
        with ServiceProcess(Path(folder, "home")) as service:
            wait_until(lambda: "Ray is up" in service.log())
            measure(openai.OpenAI(base_url=f"{service.url}/v1", api_key="unused"), jobs, args.repeats)


def measure(sdk: openai.OpenAI, jobs: list[str], repeats: int) -> None:
    def ask(client: int, job: int | None = None, tokens: int = TOKENS) -> tuple[str, int]:
        *chunks, last = sdk.chat.completions.create(
            model=f"job:{jobs[client % 2 if job is None else job]}",
            messages=[{"role": "user", "content": f"Write a long essay about {TOPICS[client]}."}],
            temperature=0,
            max_tokens=tokens,
            stream=True,
            stream_options={"include_usage": True},
        )
        return "".join(chunk.choices[0].delta.content or "" for chunk in chunks), last.usage.completion_tokens

    def timed(clients: int) -> tuple[float, list[str]]:
        started = time.perf_counter()
        with ThreadPoolExecutor(clients) as pool:
            texts, counts = zip(*pool.map(ask, range(clients)), strict=True)
        return sum(counts) / (time.perf_counter() - started), list(texts)

    for what, client in (("The first answer, with the start of a replica", 0), ("The second adapter's first", 1)):
        started = time.perf_counter()
        ask(client, tokens=1)
        print(f"{what}: {time.perf_counter() - started:.1f} s")
    rounds = [(timed(1), timed(8)) for _ in range(repeats)]
    one, eight = (statistics.median(speed for speed, _ in own) for own in zip(*rounds, strict=True))
    print(f"Tokens a second: {one:.0f} for one client, {eight:.0f} for eight, {eight / one:.1f} times as many")
    together = rounds[-1][1][1]
    for what, shift in (("their own model's alone", 0), ("the other adapter's", 1)):
        alone = [ask(client, (client + shift) % 2, TOKENS // 4)[0] for client in range(8)]
        print(f"Answers that begin as {what}: {sum(map(str.startswith, together, alone))} of 8")


if __name__ == "__main__":
    main()
