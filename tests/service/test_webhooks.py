import time

import openai
import pytest

from mixtune.errors import UserError
from mixtune_service import webhooks
from mixtune_service.settings import ServiceSettings
from mixtune_service.webhooks import deliver_due, require_allowed
from tests.service.receiver import Receiver
from tests.service.site import spec

DAY = 86_400


@pytest.fixture
def receiver():
    with Receiver() as started:
        yield started


@pytest.fixture
def site(make_site, receiver):
    return make_site(allowed_webhooks=f"{receiver.url}/hooks")


@pytest.fixture
def secret(http, receiver):
    return http.post("/v1/webhooks", json={"url": f"{receiver.url}/hooks/ml?token=1"}).json()["secret"]


def test_openais_sdk_verifies_an_event_for_each_way_that_a_job_comes_to_rest(site, http, receiver, secret):
    site.succeed(done := site.start(name="Données ✓"))
    site.end(site.start(), "FAILED", 2, "Error: The source client is empty.")
    waiting = site.submit()
    for action in ("pause", "pause", "cancel"):
        http.post(f"/v1/jobs/{waiting}/{action}")
    deliver_due(site.store)
    deliver_due(site.store, time.time() + DAY)

    sdk = openai.OpenAI(api_key="unused", base_url=receiver.url, webhook_secret=secret).webhooks
    events = {event.type: event for event in (sdk.unwrap(body, headers) for _, headers, body in receiver.requests)}
    assert len(receiver.requests) == 4
    assert {kind.removeprefix("fine_tuning.job.") for kind in events} == {"succeeded", "failed", "paused", "cancelled"}
    succeeded = events["fine_tuning.job.succeeded"]
    assert isinstance(succeeded, openai.types.webhooks.FineTuningJobSucceededWebhookEvent)
    assert (succeeded.data.id, succeeded.data.name) == (done, "Données ✓")
    assert events["fine_tuning.job.failed"].data.reason == "The source client is empty."
    path, headers, body = receiver.requests[0]
    assert path == "/hooks/ml?token=1"
    with pytest.raises(openai.InvalidWebhookSignatureError):
        sdk.unwrap(body + b" ", headers)
    assert secret not in http.get("/v1/webhooks").text


def test_an_event_is_sent_again_after_a_restart_and_a_redirect_is_not_followed(make_site, site, http, receiver, secret):
    receiver.answers = [500, 307]
    site.succeed(site.start())
    deliver_due(site.store, now := time.time())
    deliver_due(site.store, now + 1)
    (shown,) = http.get("/v1/webhooks").json()["data"]
    assert (len(receiver.requests), shown["pending"], shown["error"]) == (1, 1, "It answered with status 500.")

    restarted = make_site(allowed_webhooks=f"{receiver.url}/hooks").store
    for later in (10, 100, DAY):
        deliver_due(restarted, now + later)
    assert len(receiver.requests) == 3
    assert len({(path, headers["webhook-id"], body) for path, headers, body in receiver.requests}) == 1
    (shown,) = http.get("/v1/webhooks").json()["data"]
    assert (shown["pending"], shown["error"]) == (0, None)


def test_a_receiver_that_never_answers_is_given_up_and_that_is_shown(site, http, receiver, secret, monkeypatch):
    monkeypatch.setattr(webhooks, "ANSWER_SECONDS", 0.02)
    monkeypatch.setattr(webhooks, "RETRY_SECONDS", (5,))
    receiver.open.clear()
    site.succeed(site.start())
    for day in range(4):
        deliver_due(site.store, time.time() + day * DAY)
    (shown,) = http.get("/v1/webhooks").json()["data"]
    assert shown["pending"] == 0
    assert "did not answer" in shown["error"]
    assert "given up after 2 tries" in shown["error"]


def test_nothing_goes_to_another_team_or_to_an_address_that_is_no_longer_allowed(
    make_site, site, http, receiver, secret
):
    site.succeed(site.start())
    other = site.key("blue")
    http.post(f"/v1/jobs/{http.post('/v1/jobs', json=spec(), headers=other).json()['id']}/cancel", headers=other)
    deliver_due(make_site().store)
    assert receiver.requests == []
    deliver_due(site.store, time.time() + DAY)
    assert [event["type"] for event in receiver.events] == ["fine_tuning.job.succeeded"]


@pytest.mark.parametrize(
    "url",
    [
        "https://other.example/ml",
        "http://hooks.example/ml",
        "https://hooks.example/mlx",
        "https://hooks.example:8443/ml",
        "https://hooks.example/ml/../admin",
        "https://hooks.example/ml/%2e%2e/admin",
        "https://hooks.example.other.example/ml",
        "https://hooks.example@other.example/ml",
        "https://hooks.example/ml\nX: y",
        "hf://hooks.example/ml",
        "",
    ],
)
def test_only_what_lies_under_an_allowed_prefix_passes(url):
    settings = ServiceSettings(allowed_webhooks="https://hooks.example/ml")
    require_allowed("https://hooks.example/ml/done?x=1", settings)
    with pytest.raises(UserError):
        require_allowed(url, settings)
