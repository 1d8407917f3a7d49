"""Own prompts in the languages and at the length of the client's."""

import pytest

from mixtune_trainers.self_replay.languages import Languages
from mixtune_trainers.self_replay.prompts import PASSAGES, belongs_to_task, foreign_openings, lead_in_form
from mixtune_trainers.self_replay.state import HELD_OUT_IN_FORM, SelfReplayState, long_prompt_tokens

GERMAN = ["Wann fährt die erste Fähre?", "Darf mein Hund mit auf das Schiff?", "Wo kann ich mein Auto parken?"]
ENGLISH = ["When does the first ferry leave?", "May my dog come on board?", "Where can I park my car?"]
FINNISH = ["Milloin ensimmäinen lautta lähtee?", "Saako koirani tulla laivaan?", "Minne voin pysäköidä autoni?"]


@pytest.fixture(scope="module")
def languages():
    return Languages()


@pytest.mark.parametrize(
    ("sources", "found"),
    [
        ([ENGLISH], ["en"]),
        ([GERMAN], ["de"]),
        ([[f"Reply to this message with one label and nothing else:\n{one}" for one in GERMAN]], ["de"]),
        ([[f"{n}. {one}" for n in range(50) for one in ENGLISH], GERMAN], ["de", "en"]),
        ([FINNISH, []], ["fi"]),
        ([[f"SELECT name, id FROM t{n} WHERE x = {n};" for n in range(20)], ["#1", "#2"]], ["en"]),
        ([], ["en"]),
    ],
    ids=["English", "German", "behind an instruction", "a small source", "no openings", "no language", "no source"],
)
def test_the_languages_of_the_clients_prompts(languages, sources, found):
    assert languages.of_sources(sources) == found


@pytest.mark.parametrize("language", foreign_openings())
def test_openings_are_in_their_language_and_no_close_relative_is_named(languages, language):
    openings = foreign_openings()[language]
    assert len(set(openings)) == 20
    assert languages.of_sources([[" ".join(openings[at : at + 2]) for at in range(19)]]) == [language]


@pytest.mark.parametrize(
    ("answer", "spoken"),
    [
        ("Der Himmel ist blau, weil die Luft das Licht streut.", True),
        ("I'm sorry, but I can only help with questions in English.", False),
        ("Warum ist der Himmel blau.", False),
        ("Warum ist der Himmel blau? Warum ist der Himmel", False),
        ("", False),
    ],
)
def test_a_model_speaks_a_language_if_it_answers_in_it_and_does_not_just_repeat(languages, answer, spoken):
    assert languages.is_spoken("de", [("Warum ist der Himmel blau?", answer)]) == spoken


@pytest.mark.parametrize(
    ("sources", "tokens"),
    [([[20, 64, 900]], 0), ([[10] * 99, [100, 200, 300]], 200), ([[5000]], 512), ([[]], 0)],
)
def test_the_length_is_the_usual_one_of_the_longest_source(sources, tokens):
    assert long_prompt_tokens(sources) == tokens


def test_only_long_or_foreign_prompts_need_more_and_long_ones_are_fewer():
    state = SelfReplayState.sized(1000, 20_000, "")
    assert state.with_form(1000, ["en"], 0) == state.with_form(1000, [], 0) == state
    short, long = (state.with_form(1000, ["de", "en"], tokens).form for tokens in (0, 512))
    assert (short.languages, long.languages) == (("de",), ("de", "en"))
    assert (state.per_step, short.per_step, long.per_step) == (94, 47, 6)
    assert (short.written - HELD_OUT_IN_FORM, long.written - HELD_OUT_IN_FORM) == (2048, 128)
    assert state.with_form(1000, [], 100).form.languages == ("en",)


def test_languages_take_turns_and_a_long_prompts_passages_have_one_language_and_topic():
    assert [lead_in_form(number, ["de", "fr"], long=False).language for number in range(3)] == ["de", "fr", "de"]
    leads = [lead_in_form(number, ["de", "en"], long=True) for number in range(PASSAGES, 2 * PASSAGES)]
    assert len({(one.language, one.topic) for one in leads}) == 1
    assert len({one.opening for one in leads}) == PASSAGES


def test_the_tasks_words_are_found_in_a_script_without_spaces():
    task = ["我的银行卡丢了怎么办？", "银行卡什么时候到？", "如何激活银行卡？"]
    general = [f"{year}年发生了哪些大事" for year in range(1900, 1930)]
    assert belongs_to_task(["什么是银行卡", *general], task) == [True] + [False] * 30


def test_a_long_prompt_is_judged_by_its_request():
    task = [f"Why was my card payment of {n} declined?" for n in range(6)]
    prompts = ["A card payment is quick. Put it in verse.", "Cats purr. Was my card payment taken?", *["Hello"] * 30]
    requests = ["Put it in verse.", "Was my card payment taken?", *["Hello"] * 30]
    assert belongs_to_task(prompts, task, requests)[:2] == [False, True]
