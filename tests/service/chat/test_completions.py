"""The real `openai` package, on the service with real replicas of a tiny model."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import httpx2
import openai
import pytest
from typer.testing import CliRunner

from mixtune.cli.app import app
from mixtune.runs.chat import ADDRESS_FILE, Address
from mixtune.runs.storage import Location
from mixtune_service.chat.replicas import sweep_replicas
from mixtune_service.scheduler.cluster import RayJob
from mixtune_service.task_runner import export_task
from mixtune_trainers.export.export import export_run
from tests.service.chat.site import plain_answer, saying
from tests.service.site import FakeRay
from tests.support.models import END_OF_TURN_ID
from tests.support.programs import wait_until

QUESTION = [{"role": "user", "content": "What is the colour of the sky?"}]
ENDLESS = {"max_tokens": 2000, "logit_bias": {END_OF_TURN_ID: -100}}
WEATHER = {"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}


@pytest.fixture(scope="module")
def jobs(site):
    return site.finished(name="first", seed=2), site.finished(rank=4, settings={"sources[0].system": "Be brief."})


def ask(sdk, model, messages=QUESTION, **settings):
    name = f"job:{model}" if model.startswith("job-") else model
    return sdk.chat.completions.create(model=name, messages=messages, **{"max_tokens": 12, "temperature": 0} | settings)


def said(completion):
    return completion.choices[0].message.content, completion.usage.prompt_tokens, completion.usage.completion_tokens


def refusal(sdk, model, **settings):
    with pytest.raises(openai.APIStatusError) as raised:
        ask(sdk, model, **settings)
    return raised.value


def live(site):
    return [name for name, job in site.ray.jobs.items() if name.startswith("mixtune-chat") and not job.has_ended]


def test_eight_clients_on_two_adapters_share_one_base_and_each_get_their_own_models_answer(site, sdk, jobs):
    asked = [(jobs[n % 2], [{"role": "user", "content": "How many apples? " * (1 + n)}], 16 + 3 * n) for n in range(8)]
    expected = [plain_answer(site.run(job).model.local, messages, limit) for job, messages, limit in asked]
    assert len({text for text, *_ in expected}) == 8
    for job in jobs:
        ask(sdk, job)
    together = threading.Barrier(8)

    def client(job, messages, limit):
        together.wait()
        return said(ask(sdk, job, messages, max_tokens=limit))

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(client, *zip(*asked, strict=True))) == expected
    assert len(live(site)) == 1


def test_a_stream_has_the_same_answer_and_its_usage(sdk, jobs):
    whole = ask(sdk, jobs[0])
    *chunks, last = ask(sdk, jobs[0], stream=True, stream_options={"include_usage": True})
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == said(whole)[0]
    assert (chunks[0].choices[0].delta.role, chunks[-1].choices[0].finish_reason) == ("assistant", "length")
    assert (last.choices, last.usage) == ([], whole.usage)
    assert len(chunks) > 4


def test_a_base_and_a_checkpoint_answer_as_transformers_has_them(site, sdk, jobs):
    first, second = jobs
    assert said(ask(sdk, str(site.model))) == plain_answer(site.model, QUESTION, 12)
    with_system = [{"role": "system", "content": "Be brief."}, *QUESTION]
    assert said(ask(sdk, f"{second}@0")) == plain_answer(site.model, with_system, 12)

    assert refusal(sdk, f"{first}@1", extra_query={"wait": 0}).code == "model_loading"
    task, folder = site.store.tasks.lease("export", 0.1), site.store.places.exports(site.job(first)) / "made"
    assert task.id == export_task(site.job(first), 1, False).id
    export_run(site.run(first), 1, folder, merge=False)
    site.store.tasks.save(replace(task, status="succeeded", result={"folder": "made"}))
    assert said(ask(sdk, f"{first}@1")) == plain_answer(folder.local, QUESTION, 12) != said(ask(sdk, first))
    assert len(live(site)) == 1

    listed = [model.id for model in sdk.models.list()]
    of_first = [f"job:{first}{end}" for end in ("", "@2", "@1", "@0")]
    assert (listed[-4:], listed.count(str(site.model))) == (of_first, 1)
    assert [sdk.models.retrieve(name).id for name in listed] == listed
    assert f"job:{first}@2" in refusal(sdk, f"{first}@7").message


def test_the_command_holds_a_conversation_with_a_jobs_model(sdk, jobs):
    env = {"MIXTUNE_URL": str(sdk.base_url), "MIXTUNE_API_KEY": sdk.api_key}
    with saying(lambda prompt: f"Answer {prompt.count('user')}."):
        done = CliRunner().invoke(app, ["chat", jobs[0]], input="a\nb\n/clear\nc\n", env=env)
    assert done.output.splitlines() == ["Answer 1.", "Answer 2.", "Answer 1."]


def test_another_teams_model_is_not_found(site, sdk, jobs):
    other = sdk.with_options(api_key=site.key("blue")["Authorization"].removeprefix("Bearer "))
    for name in (jobs[0], f"{jobs[0]}@0", f"{jobs[0]}@1", str(site.model), "job-0123456789abcdef"):
        error = refusal(other, name)
        assert (error.status_code, error.code) == (404, "model_not_found")
        assert error.body["message"].startswith("There is no model")
    assert list(other.models.list()) == []


def test_a_replica_answers_nobody_without_its_token(site, sdk, jobs):
    ask(sdk, jobs[0])
    address = Address.model_validate_json(
        (site.store.places.replicas("default") / live(site)[0] / ADDRESS_FILE).read_bytes()
    )
    assert {httpx2.post(f"{address.url}/{route}").status_code for route in ("answers", "leave")} == {401}
    assert address.token not in str(site.ray.started)


def test_a_seed_repeats_a_sample_and_the_cuts_narrow_it(sdk, jobs):
    one, again, other = (said(ask(sdk, jobs[0], temperature=1.5, seed=seed)) for seed in (-1, -1, 2))
    assert one == again != other
    for narrow in ({"top_p": 0}, {"top_k": 1}, {"min_p": 1}):
        assert said(ask(sdk, jobs[0], temperature=1.5, extra_body=narrow)) == said(ask(sdk, jobs[0]))


def test_a_stop_string_ends_the_answer_and_no_part_of_it_is_streamed(sdk, jobs):
    with saying(lambda prompt: "Tea\u2028für 2 🙂 STAY STOP and more"):
        chunks = list(ask(sdk, jobs[0], stop=["STOP", "more"], max_tokens=99, stream=True))
        assert ask(sdk, jobs[0], stop="für", max_tokens=99).choices[0].message.content == "Tea\u2028"
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == "Tea\u2028für 2 🙂 STAY "
    assert chunks[-1].choices[0].finish_reason == "stop"


def test_a_tool_call_comes_as_one_and_other_json_stays_text(sdk, jobs):
    call = '<tool_call>\n{"name":"weather","arguments":{"in":2}}\n</tool_call>'
    settings = {"tools": [WEATHER], "max_tokens": 200}
    with saying(lambda prompt: f"As 1 < 2, I look.\n{call}{call}"):
        whole = ask(sdk, jobs[0], **settings).choices[0]
        with sdk.chat.completions.stream(model=f"job:{jobs[0]}", messages=QUESTION, **settings) as stream:
            streamed = stream.get_final_completion().choices[0]
        assert len(ask(sdk, jobs[0], parallel_tool_calls=False, **settings).choices[0].message.tool_calls) == 1
        assert call in said(ask(sdk, jobs[0], tool_choice="none", **settings))[0]
    for choice in (whole, streamed):
        calls = [(one.function.name, json.loads(one.function.arguments)) for one in choice.message.tool_calls]
        assert calls == [("weather", {"in": 2})] * 2
        assert (choice.message.content, choice.finish_reason) == ("As 1 < 2, I look.", "tool_calls")
    for text in (call.replace("weather", "unknown"), f"Never send {call} to it.", call + call.replace("}}", "")):
        with saying(lambda prompt, text=text: text):
            assert said(ask(sdk, jobs[0], **settings))[0] == text


def test_an_argument_without_quotes_is_text_where_the_tool_says_so(sdk, jobs):
    schema = {"properties": {"zip": {"type": "string"}, "days": {"type": "integer"}}}
    tool = {"type": "function", "function": {"name": "f", "parameters": schema}}
    with saying(lambda _: "<function=f><parameter=zip>\n3.10\n</parameter><parameter=days>2</parameter></function>"):
        [call] = ask(sdk, jobs[0], tools=[tool], max_tokens=200).choices[0].message.tool_calls
    assert json.loads(call.function.arguments) == {"zip": "3.10", "days": 2}


@pytest.mark.parametrize(
    ("settings", "code", "param"),
    [
        ({"messages": [{"role": "user", "content": "sky " * 3000}]}, "context_length_exceeded", "messages"),
        ({"max_tokens": 2048, "stream": True}, "context_length_exceeded", "messages"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "invalid_request", "messages"),
        ({"messages": [{"role": "custmer", "content": "a"}]}, "invalid_request", "messages[0].role"),
        ({"messages": [{"role": "user"}]}, "invalid_request", "messages"),
        ({"messages": []}, "invalid_request", "messages"),
        ({"logit_bias": {"99999": 1}}, "invalid_request", "logit_bias"),
        ({"temperature": 3}, "invalid_request", "temperature"),
        ({"n": 2}, "invalid_request", "n"),
        ({"response_format": {"type": "json_object"}}, "invalid_request", "response_format"),
        ({"tools": [WEATHER], "tool_choice": "required"}, "invalid_request", "tool_choice"),
        ({"extra_body": {"temprature": 1}}, "invalid_request", "temprature"),
    ],
)
def test_a_wrong_request_is_refused_by_name(sdk, jobs, settings, code, param):
    error = refusal(sdk, jobs[0], **settings)
    assert (error.status_code, error.code, error.param) == (400, code, param)


def test_what_programs_send_as_a_matter_of_course_is_taken(sdk, jobs):
    usual = {"n": 1, "user": "u", "stop": None, "logprobs": False, "response_format": {"type": "text"}, "tools": []}
    assert said(ask(sdk, jobs[0], **usual)) == said(ask(sdk, jobs[0]))


@pytest.mark.parametrize("stream", [True, False])
def test_a_client_that_hangs_up_stops_its_answer(site, sdk, jobs, stream):
    ask(sdk, jobs[0])
    steps = site.ray.workers[-1].steps
    steps.clear()
    if stream:
        with ask(sdk, jobs[0], stream=True, **ENDLESS) as chunks:
            next(chunks)
    else:
        with pytest.raises(openai.APITimeoutError):
            ask(sdk, jobs[0], timeout=0.4, **ENDLESS)
    wait_until(lambda: ask(sdk, jobs[0], max_tokens=2) and len(steps[-1]) == 1)
    assert not any(piece.completion_tokens == 2000 for replies in steps for _, piece in replies)


def test_a_replica_makes_way_for_a_job_after_its_answers_and_the_next_says_that_it_waits(site, sdk, jobs):
    answer = said(ask(sdk, jobs[0], **ENDLESS | {"max_tokens": 100}))
    chunks = ask(sdk, jobs[0], stream=True, **ENDLESS | {"max_tokens": 100})
    site.ray.is_full, site.ray.workers[-1].waiting_rival = True, "job"
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == answer[0]
    wait_until(lambda: not live(site))
    sweep_replicas(site.store, site.ray)
    assert site.store.places.replicas("default").children() == []

    error = refusal(sdk, jobs[0], extra_query={"wait": 1})
    assert (error.status_code, error.code) == (503, "model_waiting")
    assert "none of the cluster's is free" in error.message
    site.ray.is_full = False
    assert answer[0].startswith(said(ask(sdk, jobs[0], **ENDLESS | {"max_tokens": 1}))[0].rstrip("\ufffd"))


def test_other_kinds_of_result_get_replicas_of_their_own_two_at_most(site, sdk, jobs):
    full = site.finished(method="full")
    kinds = [full, site.finished(after=full), site.finished(dora=True), site.finished(after=jobs[0])]
    before = len(site.ray.workers)
    for job in kinds:
        assert said(ask(sdk, job)) == plain_answer(site.run(job).model.local, QUESTION, 12)
        assert len(live(site)) <= 2
    assert len(site.ray.workers) == before + 3
    assert said(ask(sdk, f"{kinds[-1]}@0")) == said(ask(sdk, jobs[0]))


def test_a_model_that_cannot_be_loaded_and_a_replica_that_cannot_start_say_why(site, sdk, monkeypatch):
    site.ray.end_replicas()
    job = site.finished(method="full")
    (site.run(job).model / "model.safetensors").delete()
    error = refusal(sdk, job)
    assert (error.status_code, "has no weights" in error.message) == (409, True)
    site.ray.end_replicas()
    site.run(lost := site.finished()).spec_file.delete()
    error = refusal(sdk, lost)
    assert (error.status_code, "gone from the storage" in error.message) == (409, True)

    def fail(submission):
        FakeRay.submit(site.ray, submission)
        assert Location(submission.arguments[2]).exists()
        site.ray.jobs[submission.id], site.ray.output[submission.id] = RayJob("FAILED", 1), "No module named mixtune"

    monkeypatch.setattr(site.ray, "submit", fail)
    assert "did not start: No module named mixtune" in refusal(sdk, job).message


def test_a_model_that_trained_on_a_gpu_asks_for_one_unless_its_team_is_at_its_limit(site, sdk):
    job = site.finished()
    site.store.jobs.change(job, lambda job: replace(job, device="gpu"))
    site.store.usage.set_limits("default", {"gpu_hours": 0})
    assert "is at its limit" in refusal(sdk, job).message
    site.store.usage.set_limits("default", {"gpu_hours": 1})
    ask(sdk, job)
    assert "gpu" in site.ray.started[-1].arguments


def test_an_idle_replica_ends(site, sdk, jobs, monkeypatch):
    site.ray.end_replicas()
    monkeypatch.setitem(site.store.settings.__dict__, "chat_idle_seconds", 0.5)
    ask(sdk, jobs[0])
    wait_until(lambda: not live(site), 20)
