"""The judge against a local server that is fair, biased, slow, refusing or talking nonsense."""

import time

import pytest
from pydantic import ValidationError

from mixtune.errors import UserError
from mixtune.runs.confinement import Confinement
from mixtune.spec.metrics import JUDGE_KEY_VARIABLE, JudgeSpec
from mixtune_trainers.metrics.figure import Case
from mixtune_trainers.metrics.judge import check, judge
from tests.trainers.metrics.judge_server import judge_server, longer_wins

KEY = "made-up-key"


@pytest.fixture(autouse=True)
def key(monkeypatch):
    monkeypatch.setenv(JUDGE_KEY_VARIABLE, KEY)


def judged(url, pairs, **settings):
    first, second = ([Case("Why?", "Because.", pair[side]) for pair in pairs] for side in (0, 1))
    return judge(JudgeSpec(url=url, model="wise", **settings), first, second)


def test_each_pair_is_shown_in_both_orders_without_its_reasoning():
    pairs = [("a", "bb"), ("", "b"), ("aa", "<think>long</think>b"), ("same", "same"), ("beyond", "the rows")]
    with judge_server() as (url, requests):
        judgement = judged(url, pairs, rows=4, criteria="Be {brief}.")
    assert judgement.scores == [1, 1, 0, 0.5]
    assert (judgement.wins.value, judgement.trouble) == (0.625, None)
    assert [request[:2] for request in requests] == [("/v1/chat/completions", f"Bearer {KEY}")] * 6
    assert "Be {brief}." in requests[0][2]["messages"][0]["content"]


def test_a_judge_that_always_takes_the_first_answer_gives_ties():
    with judge_server(lambda shown: "A") as (url, _):
        assert judged(url, [("a", "bb"), ("aa", "b")]).scores == [0.5, 0.5]


def test_a_busy_judge_is_asked_again():
    replies = iter([429, 503])
    with judge_server(lambda shown: next(replies, None) or longer_wins(shown)) as (url, _):
        assert judged(url, [("a", "bb")]).scores == [1]


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        (lambda: time.sleep(0.5) or "A", "it took over 0.3 s"),
        (lambda: 401, "it answered with status 401"),
        (lambda: 307, "it answered with status 307"),
        (lambda: "A banana is better than B.", "its reply held no verdict"),
        (lambda: None, "its reply held no verdict"),
        (lambda: b"<html>", "its reply held no verdict"),
        (lambda: b" " * (2 << 20), "its reply was over 1 MB"),
    ],
)
def test_a_row_without_a_verdict_is_left_out_and_counted(reply, cause):
    with judge_server(lambda shown: reply() if "bad" in shown.values() else longer_wins(shown)) as (url, requests):
        judgement = judged(url, [("a", "bb"), ("a", "bad")], timeout=0.3 if "took" in cause else 30)
    assert judgement.scores[1] is None
    assert judgement.failed[cause] >= 1
    assert KEY not in judgement.trouble
    assert {path for path, *_ in requests} == {"/v1/chat/completions"}


def test_a_judge_that_refuses_everything_fails_its_trial_and_is_not_asked_for_long():
    with judge_server(lambda shown: 403) as (url, requests):
        with pytest.raises(UserError, match="status 403"):
            check(JudgeSpec(url=url, model="wise"))
        assert judged(url, [("a", "b")] * 200).wins.rows == 0
    assert len(requests) < 30


def test_the_service_calls_only_the_judges_that_its_operator_allows(monkeypatch):
    with judge_server() as (url, requests):
        for variable, value in Confinement(judges=(f"{url}/other",)).as_environment().items():
            monkeypatch.setenv(variable, value)
        with pytest.raises(UserError, match="MIXTUNE_ALLOWED_JUDGES"):
            judged(url, [("a", "b")])
    assert requests == []


@pytest.mark.parametrize("url", ["http://me:secret@localhost/v1", "http://localhost/v1?key=secret", "localhost/v1"])
def test_a_url_holds_no_key(url):
    with pytest.raises(ValidationError):
        JudgeSpec(url=url, model="wise")
