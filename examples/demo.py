"""`make demo`: starts the service, tunes a small chat model over REST, and shows what has changed."""

import os
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from mixtune.cli.outcome import print_outcome
from mixtune.cli.progress import ProgressDisplay
from mixtune.client import Client, ServiceError
from mixtune_trainers.imports import peft_without_bitsandbytes

SPEC = Path(__file__).with_name("quickstart.yaml")
OUT = Path("out/demo").resolve()
QUESTIONS = ("Could my dog come along?", "What is the capital of France?")  # Neither is among the training rows.


@contextmanager
def service() -> Iterator[Client]:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    url, log = f"http://127.0.0.1:{port}", OUT / "service.log"
    print(f"Starting the service at {url}", file=sys.stderr)
    command = [sys.executable, "-m", "mixtune", "serve", f"--port={port}", f"--home={OUT / 'service'}"]
    # The demo keeps away from any database, storage or cluster that the environment names.
    env = {key: value for key, value in os.environ.items() if not key.startswith("MIXTUNE_")}
    with log.open("wb") as output:
        process = subprocess.Popen(command, env=env, stdout=output, stderr=output, start_new_session=True)
    try:
        with Client(url, api_key="") as client:
            while not _answers(client):
                if process.poll() is not None:
                    sys.exit(f"The service did not start:\n{log.read_text()}")
                time.sleep(0.2)
            yield client
    finally:
        process.terminate()
        process.wait()


def _answers(client: Client) -> bool:
    try:
        list(client.jobs())
    except ServiceError:
        return False
    return True


def answers(folder: Path) -> list[tuple[str, str, str]]:
    """Each question, and its answer before and after tuning. The download needs only peft and transformers."""
    from peft import AutoPeftModelForCausalLM
    from transformers import AutoTokenizer, logging

    logging.disable_progress_bar()
    with peft_without_bitsandbytes():
        model: Any = AutoPeftModelForCausalLM.from_pretrained(folder, dtype="float32")
    tokenizer = AutoTokenizer.from_pretrained(folder)

    def answer(question: str) -> str:
        chat = [{"role": "user", "content": question}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
        tokens = model.generate(**prompt, max_new_tokens=48, do_sample=False)[0, prompt["input_ids"].shape[1] :]
        return " ".join(tokenizer.decode(tokens, skip_special_tokens=True).split())

    with model.disable_adapter():
        before = [answer(question) for question in QUESTIONS]
    return list(zip(QUESTIONS, before, map(answer, QUESTIONS), strict=True))


def main() -> None:
    shutil.rmtree(OUT / "service", ignore_errors=True)
    shutil.rmtree(OUT / "model", ignore_errors=True)
    OUT.mkdir(parents=True, exist_ok=True)
    with service() as client:
        job = client.submit(SPEC)
        print(f"Submitted {SPEC.name} as {job.id}", file=sys.stderr)
        with ProgressDisplay() as display:
            for event in client.follow(job.id, on_wait=display.activity):
                display.show(event)
        if (job := client.job(job.id)).status != "succeeded":
            sys.exit(f"The job is {job.status}: {job.reason}")
        summary, folder = client.summary(job.id), client.download(job.id, OUT / "model")
        (report := OUT / "report.html").write_text(client.report(job.id), encoding="utf-8")
    print_outcome(summary)
    for question, before, after in answers(folder):
        print(f"Question: {question}\nBefore:   {before}\nAfter:    {after}\n")
    print(f"The model is in {folder}\nThe report is {report}")


if __name__ == "__main__":
    main()
