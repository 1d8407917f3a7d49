"""The service with jobs that have real models, and real replicas, which run on threads instead of on Ray."""

import asyncio
import threading
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from mixtune.runs.chat import WEIGHTS_FILE, Weights
from mixtune.runs.events import StatusEvent
from mixtune.runs.storage import Location
from mixtune.runs.summary import Summary
from mixtune.spec import parse_spec
from mixtune_service import actions
from mixtune_service.scheduler.cluster import RayJob
from mixtune_trainers.serving.engine import Engine, failure_of
from mixtune_trainers.serving.replica import Replica
from mixtune_trainers.serving.routes import serve
from mixtune_trainers.serving.sampling import Sampler
from tests.service.site import CALLER, SOURCES, FakeRay, Site
from tests.support.models import END_OF_TURN_ID, tiny_tokenizer
from tests.support.runs import write_rows
from tests.trainers.export.conftest import Run


class ThreadWorker:
    def __init__(self, ray):
        self.ray, self.waiting_rival, self.steps = ray, None, []

    async def place(self, on_wait):
        while self.ray.is_full:
            on_wait("It needs 1 x CPU, and none of the cluster's is free.")
            await asyncio.sleep(0.02)

    async def load(self, weights):
        try:
            self.engine = await asyncio.to_thread(Engine, weights, torch.device("cpu"))
        except Exception as error:
            return failure_of(error)

    async def advance(self, added, cancelled):
        self.steps.append(await asyncio.to_thread(self.engine.advance, added, cancelled))
        return self.steps[-1]

    async def rival(self):
        return self.waiting_rival

    def close(self):
        pass


class ThreadRay(FakeRay):
    def __init__(self):
        super().__init__()
        self.is_full, self.workers, self._threads = False, [], []

    def submit(self, submission):
        super().submit(submission)
        if submission.id.startswith("mixtune-chat-"):
            self.workers.append(ThreadWorker(self))
            self._threads.append(threading.Thread(target=self._run, args=(submission, self.workers[-1])))
            self._threads[-1].start()

    def end_replicas(self):
        self.is_full = False
        for worker in self.workers:
            worker.waiting_rival = "job"
        while self._threads:
            self._threads.pop().join()

    def _run(self, submission, worker):
        folder, idle_seconds = Location(submission.arguments[2]), float(submission.arguments[3])
        weights = Weights.model_validate_json((folder / WEIGHTS_FILE).read_bytes())
        asyncio.run(serve(Replica(worker, weights, idle_seconds), "127.0.0.1", folder))
        self.jobs[submission.id] = RayJob("SUCCEEDED", 0)


class ChatSite(Site):
    def __init__(self, folder, model, by=0.05):
        super().__init__(folder / "home", allowed_paths=str(model) if isinstance(model, Path) else "")
        self.model, self.by, self.ray = model, by, ThreadRay()
        self.rows = write_rows(folder / "rows.jsonl", [{"question": f"Sky {n}?", "answer": f"{n}."} for n in range(6)])
        self.restart()

    def finished(self, *, name=None, after=None, seed=1, settings=(), **tune):
        """A job whose weights were moved at random, by `seed`, which is also the step of its result."""
        spec = {"model": f"job:{after}" if after else str(self.model), "sources": SOURCES, "name": name, "tune": tune}
        job_id = actions.submit(parse_spec(spec), CALLER, self.store, None).id
        self.reconcile()
        start = self.run(after) if after else self.model
        run = Run(str(self.run(job_id)), self.rows, start, tune, self.by, dict(settings))
        if seed != 1:
            run.save(seed)
        run.export()
        run.folder.write_summary(Summary(status="succeeded", stop_reason="steps", steps=seed, selected_step=seed))
        self.write(job_id, StatusEvent(status="succeeded"))
        self.end(job_id, "SUCCEEDED", 0)
        return job_id

    def close(self):
        self.ray.end_replicas()
        self.store.database.close()


def plain_answer(folder, messages, max_tokens):
    """The text, and the counts of the prompt's and the answer's tokens."""
    tokenizer, model = AutoTokenizer.from_pretrained(folder), AutoModelForCausalLM.from_pretrained(folder)
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    asked = prompt["input_ids"].shape[1]
    # The last ids only pad the embeddings.
    padding = list(range(len(tokenizer), model.config.vocab_size))
    made = model.generate(**prompt, max_new_tokens=max_tokens, do_sample=False, suppress_tokens=padding)[0, asked:]
    return tokenizer.decode(made, skip_special_tokens=True), asked, len(made)


@contextmanager
def saying(text_of):
    """Makes every model answer with `text_of(prompt)`."""
    tokenizer = tiny_tokenizer()

    def choose(self, logits, prompt, answer):
        if not answer:
            self.script = [*tokenizer.encode(text_of(tokenizer.decode(prompt))), END_OF_TURN_ID]
        return self.script[len(answer)]

    with mock.patch.object(Sampler, "choose", choose):
        yield
