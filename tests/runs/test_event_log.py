import json
import math

from mixtune.runs.event_log import EventLog, read_events
from mixtune.runs.events import EvalEvent, NoticeEvent, SourceEval
from mixtune.runs.folder import RunFolder
from mixtune.runs.storage import Location


def test_numbers_go_on_over_restarts_and_reading_starts_anywhere(tmp_path):
    folder = RunFolder(Location(tmp_path))
    for restart in range(3):
        with EventLog(folder) as log:
            for number in range(3):
                log.append(NoticeEvent(message=f"{restart}.{number}\u2028\n"))
            log.join_segments()
    for after in range(11):
        assert [event.seq for event in read_events(folder, after)] == list(range(after + 1, 10))
    lines = (tmp_path / "events.jsonl").read_bytes().splitlines()
    assert [json.loads(line)["message"][:3] for line in lines] == [f"{a}.{b}" for a in range(3) for b in range(3)]


def test_an_event_is_passed_on_only_once_it_is_stored(tmp_path):
    folder, seen = RunFolder(Location(tmp_path)), []
    log = EventLog(folder, lambda events: seen.append((events, list(read_events(folder)))))
    event = log.append(NoticeEvent(message="hello"))
    assert seen == []
    log.flush()
    assert seen == [([event], [event])]


def test_a_number_that_is_not_finite_is_stored_as_valid_json(tmp_path):
    log = EventLog(RunFolder(Location(tmp_path)))
    log.append(EvalEvent(step=1, sources={"a": SourceEval(loss=math.nan, loss_tokens=1)}))
    log.join_segments()
    assert json.loads((tmp_path / "events.jsonl").read_text())["sources"]["a"]["loss"] is None
