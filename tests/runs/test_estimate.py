import pytest

from mixtune.errors import UserError
from mixtune.runs.estimate import Speed, Work, estimate, parse_prices, price_of

AN_HOUR = Work(training_flops=3e17, tokens=10**7, measuring_flops=5e16, precision="auto", workers=(1, 1))
SPEED = Speed(flops_per_second=1e14, fixed_seconds=100, token_flops=3e10, precisions=("auto", "bf16"))


def of(speeds=(SPEED,), hardware="H100", **changes):
    return estimate([AN_HOUR.model_copy(update=changes)], hardware, speeds)


def test_more_gpus_shorten_a_run_and_more_cpu_workers_do_not():
    assert str(of().priced(2, "EUR")) == (
        "43 min to 84 min, 0.71 to 1.4 GPU hours, 1.43 to 2.80 EUR. From 1 earlier run on H100."
    )
    assert of(workers=(7, 7)).likeliest_seconds == pytest.approx(600)
    assert of(workers=(7, 7), hardware="CPU").seconds == of().seconds
    assert of(workers=(1, 7)).seconds == (of(workers=(7, 7)).seconds[0], of().seconds[1])


def test_runs_of_another_size_or_precision_say_nothing_and_then_only_a_data_sheet_does():
    tiny = SPEED.model_copy(update={"token_flops": 1e6, "flops_per_second": 1e9})
    assert of([tiny, SPEED]) == of()
    assert (of([tiny]).earlier_runs, of([tiny], "CPU"), of(precision="fp32")) == (0, None, None)


def test_max_hours_bounds_the_range():
    bounded = of(max_hours=1)
    assert (bounded.seconds[1], bounded.gpu_hours[1], bounded.cut_short, of().cut_short) == (3600, 1, True, False)


def test_own_answers_are_counted_once_for_a_base():
    writing = AN_HOUR.model_copy(update={"own_answers_flops": 1e17, "own_answers_key": "base"})
    assert estimate([writing, writing], "H100", [SPEED]).likeliest_seconds == pytest.approx(8200)
    assert estimate([writing], "H100", [SPEED.model_copy(update={"own_answers_key": "base"})]) == of()


def test_a_price_without_a_name_is_for_gpus_only_and_a_decimal_comma_is_refused():
    prices = parse_prices("2.5, h100 = 3")
    assert [price_of(name, prices) for name in ("H100", "L4", "CPU")] == [3, 2.5, None]
    for wrong in ("2,5", "H100=3,20", "$2", "-1"):
        with pytest.raises(UserError, match="MIXTUNE_PRICES"):
            parse_prices(wrong)
