import pytest

from benchmarks.fair_share import SHORT_OF_HOURS, simulate


@pytest.mark.slow
def test_ten_teams_break_no_limit_and_none_that_has_hours_waits_long(make_site):
    waits = simulate(make_site(), 200)
    assert max(minutes for team, minutes in waits.items() if team not in SHORT_OF_HOURS) <= 60
