"""Each metric against its reference library or worked examples."""

import json
import random
import sys
from fractions import Fraction

import numpy as np
import pytest

from mixtune.errors import UserError
from mixtune.runs.confinement import Confinement
from mixtune.spec.metrics import FIGURES
from mixtune_trainers.metrics import labels, own
from mixtune_trainers.metrics.catalog import score
from mixtune_trainers.metrics.figure import Case, Mean, interval, paired_interval
from mixtune_trainers.metrics.number import final_number

CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo", "days": 2}}\n</tool_call>'
REFERENCES = {
    "accuracy": "lost_card",
    "macro_f1": "lost_card",
    "exact_match": "The capital is Oslo",
    "number": "Twice 9 is 18.\n#### 18",
    "json": '{"city": "Oslo", "days": 2}',
    "tool_call": CALL,
    "chrf": "The capital is Oslo",
    "rouge_l": "The capital is Oslo",
}


def values(name, reference, answer, known=()):
    return {key: figure.value for key, figure in score([name], [Case("", reference, answer)], known).items()}


def main(name, reference, answer):
    return values(name, reference, answer)[FIGURES[name][0]]


@pytest.mark.parametrize("name", REFERENCES)
def test_wrapping_does_not_count_and_an_answer_that_is_empty_or_cut_off_is_not_right(name):
    right = REFERENCES[name]
    assert tuple(values(name, right, right)) == FIGURES[name]
    for answer in (f" {right}\n", f"```json\n{right}\n```", f"<think>7, no.</think>\n\n{right}", f"7?</think>{right}"):
        assert main(name, right, answer) == pytest.approx(1), answer
    assert main(name, f"<think>Hm.</think>{right}", right) == pytest.approx(1)
    for answer in ("", "```", f"<think>It is {right}"):
        assert main(name, right, answer) == 0, answer
    assert main(name, right, right[: len(right) // 2]) < 0.7


def classified(seed, skill):
    rng, names = random.Random(seed), [f"label_{index}" for index in range(9)]
    rights = [names[index**2 % 7] for index in range(300)]
    return [
        Case("", right, right if rng.random() < skill else rng.choice([*names, "Sorry"])) for right in rights
    ], names


def test_label_figures_and_their_paired_interval_are_those_of_scikit_learn_and_scipy():
    from scipy.stats import bootstrap
    from sklearn.metrics import accuracy_score, confusion_matrix, f1_score

    (before, names), (after, _) = classified(1, 0.4), classified(2, 0.7)
    rights, now = [case.reference for case in after], [case.answer for case in after]
    old, new = (score(["accuracy", "macro_f1"], cases, names) for cases in (before, after))

    def macro_f1(right, given):
        return f1_score(right, given, labels=sorted({*right, *given} - {"Sorry"}), average="macro")

    assert new["accuracy"].value == pytest.approx(accuracy_score(rights, now))
    assert new["macro_f1"].value == pytest.approx(macro_f1(rights, now))
    assert new["no_label"].value == now.count("Sorry") / 300
    table = labels.confusions(after, names)
    assert [[table[a, b] for b in names] for a in names] == confusion_matrix(rights, now, labels=names).tolist()

    drawn = np.random.default_rng(3).integers(300, size=40)
    weighted = new["macro_f1"].weighted(np.bincount(drawn, minlength=300).astype(float))
    assert weighted == pytest.approx(macro_f1(np.array(rights)[drawn], np.array(now)[drawn]))
    gains = new["accuracy"].values - old["accuracy"].values
    theirs = bootstrap([gains], np.mean, method="percentile", rng=0).confidence_interval
    assert paired_interval(old["accuracy"], new["accuracy"]) == pytest.approx(tuple(theirs), abs=0.01)
    assert paired_interval(new["macro_f1"], new["macro_f1"]) == (0, 0)
    assert interval(Mean([1, 0.5, 1, 1])) is None


def test_a_few_rows_that_all_changed_alike_prove_no_exact_change():
    assert paired_interval(Mean([0] * 7), Mean([1] * 7)) == pytest.approx((0.367, 1), abs=0.001)
    assert paired_interval(Mean([1] * 7), Mean([1] * 7)) == pytest.approx((-0.308, 0.308), abs=0.001)
    assert paired_interval(Mean([0] * 7), Mean([0.5] * 7)) is None
    assert interval(Mean([1] * 7)) == pytest.approx((0.646, 1), abs=0.001)
    assert interval(Mean([0.5] * 7)) is None


@pytest.mark.parametrize(("rows", "gained", "lost"), [(7, 0.9, 0), (20, 0.05, 0.02), (200, 0.3, 0.1)])
def test_the_interval_of_a_share_covers_the_true_change_about_95_times_in_100(rows, gained, lost):
    samples = np.random.default_rng(0).choice([1, -1, 0], (400, rows), p=[gained, lost, 1 - gained - lost])
    intervals = [paired_interval(Mean(changes < 0), Mean(changes > 0)) for changes in samples]
    assert sum(low <= gained - lost <= high for low, high in intervals) >= 0.92 * len(samples)


def test_a_label_may_be_decorated_unless_that_tells_two_apart():
    known = labels.Labels(["Lost card", "US", "us", "5", ".5"], [])
    answers = ['"lost  card".', "**LOST CARD**", "US", "us", "Us", "It is Lost card", "5.", ".5", ""]
    assert [known.of(answer) for answer in answers] == [*["Lost card"] * 2, "US", "us", None, None, "5", ".5", None]


@pytest.mark.parametrize(
    ("number", "answer", "right"),
    [
        ("1200", "She earns $1,200.00 a week.", 1),
        ("18", "#### 18\nQuestion 2: what is 5 + 5?", 1),
        ("18", "#### Step one\nTwice 9 is 18", 1),
        ("18", "18 is wrong, it is 19", 0),
        ("-3", "It falls to -$3.", 1),
        ("3", "It falls to -3", 0),
        ("3", "pages 1-3", 1),
        ("0.5", r"So \boxed{\frac{1}{2}} of the 8", 1),
        ("3", "1,2,3", 1),
        ("3", "9" * 5000, 0),
    ],
)
def test_the_final_number(number, answer, right):
    assert main("number", f"2 + 2 = <<2+2=4>>4\n#### {number}", answer) == right


@pytest.mark.parametrize(
    ("answer", "fields", "valid"),
    [
        ('Here:\n```json\n{"b": {"c": [true, "x"]}, "a": 1.0}\n```\nDone.', 1, 1),
        ('{"a": 1, "b": {"c": [1, "x"]}}', 2 / 3, 1),
        ('{"a": 1}', 1 / 3, 1),
        ('{"a": 1, "b": {"c": [true, "x"]}, "made_up": null}', 3 / 4, 1),
        ('{"a": NaN}', 0, 0),
        ("{'a': 1}", 0, 0),
        ("[" * 5000, 0, 0),
    ],
    ids=range(7),
)
def test_json_fields(answer, fields, valid):
    assert values("json", '{"a": 1, "b": {"c": [true, "x"]}}', answer) == {"json_fields": fields, "json_valid": valid}


ARGUMENTS = '{"days": 2, "city": "Oslo"}'
FORMS = {
    "llama 3": f'<|python_tag|>{{"name": "weather", "parameters": {ARGUMENTS}}}',
    "llama tags": f"<function=weather>{ARGUMENTS}</function>",
    "pythonic": '<|python_start|>[weather(city="Oslo", days=2)]<|python_end|>',
    "mistral v3": f'[TOOL_CALLS] [{{"name": "weather", "arguments": {ARGUMENTS}, "id": "abcdefghi"}}]',
    "mistral v11": f"[TOOL_CALLS]weather[CALL_ID]abcdefghi[ARGS]{ARGUMENTS}",
    "deepseek v3": f"<｜tool▁call▁begin｜>function<｜tool▁sep｜>weather\n```json\n{ARGUMENTS}\n```<｜tool▁call▁end｜>",
    "deepseek v3.1": f"<｜tool▁call▁begin｜>weather<｜tool▁sep｜>{ARGUMENTS}<｜tool▁call▁end｜>",
    "kimi": f"<|tool_call_begin|>functions.weather:0<|tool_call_argument_begin|>{ARGUMENTS}<|tool_call_end|>",
    "gpt-oss": f"<|channel|>analysis<|message|>? to=functions.weather<|channel|>commentary json<|message|>{ARGUMENTS}",
    "qwen3-coder": "<tool_call>\n<function=weather>\n<parameter=city>\nOslo\n</parameter>\n"
    "<parameter=days>\n2\n</parameter>\n</function>\n</tool_call>",
    "glm": "<tool_call>weather\n<arg_key>city</arg_key>\n<arg_value>Oslo</arg_value>\n"
    "<arg_key>days</arg_key>\n<arg_value>2</arg_value>\n</tool_call>",
    "minimax": '<invoke name="weather"><parameter name="city">Oslo</parameter>'
    '<parameter name="days">2</parameter></invoke>',
    "gemma": '<|tool_call>call:weather{city:<|"|>Oslo<|"|>,days:2}<tool_call|>',
    "openai": json.dumps({"tool_calls": [{"function": {"name": "weather", "arguments": ARGUMENTS}}]}),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_call_is_read_in_each_templates_form(form):
    answer = FORMS[form]
    assert values("tool_call", CALL, answer) == {"tool_call": 1, "tool_name": 1}
    assert values("tool_call", CALL, answer.replace("Oslo", "Rome")) == {"tool_call": 0, "tool_name": 1}
    assert values("tool_call", CALL, answer.replace("weather", "news")) == {"tool_call": 0, "tool_name": 0}
    assert main("tool_call", CALL, answer[: answer.index("Oslo")]) == 0


def test_calls_come_in_any_order_and_none_is_right_where_none_is_wanted():
    other = CALL.replace("Oslo", "Rome")
    assert [main("tool_call", CALL + other, answer) for answer in (other + CALL, CALL, CALL + CALL)] == [1, 0, 0]
    assert [main("tool_call", "Which city?", answer) for answer in ("Where?", CALL, CALL[:30], "")] == [1, 0, 0, 0]


def test_chrf_and_rouge_are_those_of_their_libraries_and_rouge_reads_other_scripts():
    from rouge_score.rouge_scorer import RougeScorer
    from sacrebleu import corpus_chrf

    references = ["The cat sat on the mat.", "It's 9 o'clock, snake_case!", "A long way from home", "Yes"]
    answers = ["A cat sat on a mat", "it is 9 o'clock snake case", "", "Yes, it is"]
    figures = score(["chrf", "rouge_l"], [Case("", *pair) for pair in zip(references, answers, strict=True)])
    assert figures["chrf"].value == pytest.approx(corpus_chrf(answers, [references]).score / 100)
    twice = corpus_chrf([answers[0], *answers[:2]], [[references[0], *references[:2]]]).score / 100
    assert figures["chrf"].weighted(np.array([2.0, 1, 0, 0])) == pytest.approx(twice)
    theirs = [RougeScorer(["rougeL"]).score(*pair)["rougeL"].fmeasure for pair in zip(references, answers, strict=True)]
    assert figures["rouge_l"].values.tolist() == theirs
    assert main("rouge_l", "кот сидит дома", "Кот спит дома") == pytest.approx(2 / 3)
    assert main("rouge_l", "我喜欢猫", "我喜欢狗") == pytest.approx(3 / 4)


@pytest.fixture
def own_file(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.chdir(tmp_path)
    (tmp_path / "json.py").write_text("def short(answer): return 1")
    (tmp_path / "our_checks.py").write_text(
        "def short(answer, reference): return len(answer) <= len(reference)\n"
        "def fails(answer): return 1 / 0\n"
        "def words(answer): return 'good'\n"
        "def other(prediction): return 1\n"
    )
    yield
    sys.modules.pop("our_checks", None)


def test_a_users_function_is_a_metric_where_code_may_run(own_file, monkeypatch):
    assert values("our_checks.py:short", "abc", "ab") == {"short": 1}
    for name, words in {
        "our_checks.py:fails": "failed on the answer 'ab': ZeroDivisionError",
        "our_checks.py:words": "should return a finite number",
        "our_checks.py:other": "should take `answer`",
        "our_checks.py:absent": "names no function",
        "absent.py:short": "has no file",
        "json.py:short": "Rename the file",
    }.items():
        with pytest.raises(UserError, match=words):
            values(name, "abc", "ab")
    for variable, value in Confinement().as_environment().items():
        monkeypatch.setenv(variable, value)
    with pytest.raises(UserError, match="MIXTUNE_ALLOW_CODE"):
        own.load("our_checks.py:short")


@pytest.mark.parametrize(
    ("text", "number"),
    [("3,5 km", "3.5"), ("1.234,50 €", "1234.5"), ("0,125", "0.125"), ("1,250", "1250"), ("1,2,3", "3"), ("4, 5", "5")],
)
def test_a_decimal_comma_is_told_from_thousands_and_lists(text, number):
    assert final_number(text) == Fraction(number)
