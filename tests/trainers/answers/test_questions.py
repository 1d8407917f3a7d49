import copy

import numpy as np
import pytest

from mixtune_data.batch import Example
from mixtune_trainers.answers.questions import Wording, scored_questions
from mixtune_trainers.report.predictions import Prediction, exact_match
from tests.support.models import tiny_tokenizer


@pytest.fixture(scope="module")
def wording():
    return Wording(tiny_tokenizer(), chat=True)


def chat_example(wording, prompt, *answers, tokenizer=None):
    ids = wording.of_prompt(prompt).tokens
    mask = [False] * len(ids)
    for answer in answers:
        for text, trained in ((answer + "<|im_end|>", True), ("\n", False)):
            tokens = (tokenizer or tiny_tokenizer()).encode(text, add_special_tokens=False)
            ids, mask = ids + tokens, mask + [trained] * len(tokens)
    return Example("client", np.array(ids, np.int32), np.array(mask), "rows.jsonl:1")


def test_exact_match_counts_short_references_whatever_their_case():
    rows = [("Lima", "Quito", " lima\n"), ("4", "4", "4"), ("red", "", "red!"), ("Because " * 20, "", "Because " * 20)]
    predictions = [Prediction(source="s", origin="", prompt="", reference=r, base=b, tuned=t) for r, b, t in rows]
    assert exact_match(predictions).model_dump() == {"rows": 3, "before": 1 / 3, "after": 2 / 3}
    assert exact_match(predictions[-1:]) is None


def test_plain_text_is_cut_in_two(wording):
    text = "the river runs north"
    ids = np.array(tiny_tokenizer().encode(text), np.int32)
    question = wording.of_example(Example("web", ids, np.arange(len(ids)) > 0))
    assert question.prompt + question.reference == text
    assert question.prompt
    assert question.continues_text


def test_every_reference_fits_its_limit_and_one_long_row_does_not_set_the_others(wording):
    examples = [chat_example(wording, "Why?", answer) for answer in ["Yes", "No way"] * 20 + ["Because " * 50]]
    *usual, long = questions = scored_questions(examples, wording, ["chrf"])
    assert (usual[0].prompt, usual[0].reference) == ("Why?", "Yes")
    assert all(question.reference_tokens < question.most_new_tokens for question in questions)
    assert len({question.most_new_tokens for question in usual}) == 1
    assert usual[0].most_new_tokens < long.reference_tokens
    assert scored_questions(examples[:1], wording, ["number"])[0].most_new_tokens == 256, "room to work it out"


def test_rows_are_asked_under_a_template_that_refuses_a_lone_prompt(wording):
    strict = copy.deepcopy(tiny_tokenizer())
    strict.chat_template = "{{ raise_exception('No system prompt') }}"
    assert Wording(strict, chat=True).of_example(chat_example(wording, "Why?", "So.")).reference == "So."


def test_a_tool_conversation_is_asked_at_its_call_whose_special_tokens_stay():
    tokenizer = copy.deepcopy(tiny_tokenizer())
    tokenizer.add_tokens(["[TOOL_CALLS]", "[ARGS]"], special_tokens=True)
    wording, call = Wording(tokenizer, chat=True), '[TOOL_CALLS]weather[ARGS]{"city": "Oslo"}'
    example = chat_example(wording, "Is it cold?", call, "It is.", tokenizer=tokenizer)
    assert scored_questions([example], wording, ["tool_call"])[0].reference == call
    assert scored_questions([example], wording, ["chrf"])[0].reference == "It is."
