"""The line between the driver and its workers, on Ray."""

import threading

import pytest

from mixtune_trainers.driver.link import Inbox, Link
from tests.support.programs import wait_until


@pytest.fixture
def link(ray_driver):
    link = Link()
    yield link
    link.close()


def test_a_burst_of_messages_is_all_there_and_in_order_once_the_workers_have_ended(link):
    """Ray hands an async actor its calls in any order, and a large one is easily overtaken."""
    inbox, sent = Inbox(link), [(number, bytes(200_000 * (number % 10 == 0))) for number in range(300)]
    for message in sent:
        link.post(message, wait=message is sent[-1])
    inbox.finished.set_result(None)
    assert inbox.take(0) == sent
    assert inbox.take(0) == []


def test_a_message_that_comes_after_a_wait_has_run_out_is_taken_once(link):
    inbox = Inbox(link)
    assert inbox.take(0.01) == []
    link.post("late")
    assert wait_until(lambda: inbox.take(0.01), what="the message") == ["late"]
    assert inbox.take(0.01) == []


def test_the_end_of_the_workers_ends_a_wait(link):
    inbox, taken = Inbox(link), []
    waiting = threading.Thread(target=lambda: taken.append(inbox.take(3600)), daemon=True)
    waiting.start()
    inbox.finished.set_result(None)
    assert wait_until(lambda: taken, what="the end of the wait") == [[]]
