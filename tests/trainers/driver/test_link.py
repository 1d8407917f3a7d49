"""The line between the driver and its workers, on Ray."""

from mixtune_trainers.driver.link import Link


def test_a_burst_of_messages_has_arrived_in_order_once_the_last_has(ray_driver):
    """Ray hands an async actor its calls in any order, and a large one is easily overtaken."""
    link, sent = Link(), [(number, bytes(200_000 * (number % 10 == 0))) for number in range(300)]
    try:
        for message in sent:
            link.post(message, wait=message is sent[-1])
        assert [number for number, _ in link.take(0)] == list(range(300))
    finally:
        link.close()
