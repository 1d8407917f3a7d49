"""All that a run asks its base model and its delivered one."""

from dataclasses import replace

from mixtune.spec import JobSpec
from mixtune_data.plan import DataPlan
from mixtune_trainers.answers.questions import Question, Wording, questions_to_read, scored_questions
from mixtune_trainers.answers.sample import HeldOut, Sample, asked_rows
from mixtune_trainers.training.state import judged_sources


def questions_of(
    spec: JobSpec, plan: DataPlan, held_out: HeldOut, repeats: HeldOut, sample: Sample, wording: Wording
) -> list[Question]:
    questions = [wording.of_prompt(prompt) for prompt in spec.eval.prompts]
    for source in (source for source in plan.sources if source.name in sample.final):
        own_repeats = repeats.get(source.name, [])
        rows = asked_rows(held_out[source.name], own_repeats, spec.seed)[: sample.final[source.name]]
        repeated = {example.origin for example in own_repeats}
        scored = scored_questions(rows, wording, source.metrics)
        questions += [replace(one, repeat=one.origin in repeated) for one in scored if one.reference is not None]
    shown = [name for name in judged_sources(spec) if name in held_out] or list(held_out)
    unscored = [asked_rows(held_out[name], [], spec.seed) for name in shown if name not in sample.final]
    questions += questions_to_read(unscored, wording)
    limit = spec.eval.max_new_tokens
    return [replace(question, most_new_tokens=limit) for question in questions] if limit else questions
