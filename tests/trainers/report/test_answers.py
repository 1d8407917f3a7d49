from dataclasses import replace

import numpy as np
import pytest
import torch

from mixtune_data.batch import Example
from mixtune_trainers.export.chat import LanguageModel, inference_step
from mixtune_trainers.report import answers
from mixtune_trainers.report.answers import Answers
from mixtune_trainers.report.predictions import exact_match, predictions_of
from mixtune_trainers.report.questions import Question, Wording
from tests.support.models import tiny_model, tiny_tokenizer


@pytest.fixture(scope="module")
def wording():
    return Wording(tiny_tokenizer(), chat=True)


def questions(*lengths):
    random = np.random.default_rng(0)
    return [Question(random.integers(3, 250, length).tolist(), 4 + length % 5, "") for length in lengths]


def language_model():
    step = inference_step(tiny_model(), torch.float32)
    return LanguageModel(step, tiny_tokenizer(), frozenset(range(0, 384, 9)), 24)


def test_an_answer_ends_with_the_models_context():
    model = replace(language_model(), stops=frozenset())
    assert [len(answer) for answer in answers._answers(model, questions(3, 22), seconds=600)] == [7, 2]


def test_when_time_is_up_whole_answers_are_left_out():
    model, asked = language_model(), questions(*[5] * 20)
    assert answers._answers(model, asked, seconds=-1) == answers._answers(model, asked, seconds=600)[:16]


def test_a_model_too_large_for_the_process_is_never_loaded():
    result = answers.answer(None, questions(5), parameters=70 * 10**9, kind="cpu", seconds=20)
    assert result == Answers([], "A model of 70.0 billion parameters would take too long to answer on a CPU.")


def chat_example(wording, prompt, reference):
    asked = wording.of_prompt(prompt).tokens
    ids = np.array(asked + tiny_tokenizer().encode(reference + "<|im_end|>", add_special_tokens=False), np.int32)
    return Example("client", ids, np.arange(len(ids)) >= len(asked), "rows.jsonl:1")


def test_exact_match_counts_short_references_whatever_their_case(wording):
    rows = [("Capital of Peru?", "Lima", "Quito", " lima\n"), ("2 + 2?", "4", "4", "4"), ("Colour?", "red", "", "red!")]
    rows.append(("Why?", "Because " * 20, "", "Because " * 20))
    encode = tiny_tokenizer().encode
    pairs = [
        (wording.of_example(chat_example(wording, q, a)), encode(base), encode(tuned)) for q, a, base, tuned in rows
    ]
    predictions = predictions_of(Answers(pairs), wording)
    assert [(one.prompt, one.reference, one.base, one.tuned) for one in predictions] == rows
    assert exact_match(Answers(pairs), predictions).model_dump() == {"rows": 3, "before": 1 / 3, "after": 2 / 3}
    assert exact_match(Answers(pairs[-1:]), predictions[-1:]) is None


def test_plain_text_is_cut_in_two_and_not_scored(wording):
    text = "the river runs north"
    ids = np.array(tiny_tokenizer().encode(text), np.int32)
    question = wording.of_example(Example("web", ids, np.arange(len(ids)) > 0))
    assert question.prompt + question.reference == text
    assert question.prompt
    assert not question.is_short
