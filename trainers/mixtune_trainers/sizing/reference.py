"""The cheapest way to the log-probabilities of the model at step 0."""

from mixtune_data.plan import DataPlan
from mixtune_data.survey.sizes import forecast
from mixtune_trainers.sizing.layout import ReferenceKind


def reference_for(plan: DataPlan) -> ReferenceKind:
    """Scoring ahead costs one forward pass over the data. Beside the run it costs one over what is trained.

    Only counted pairs are known ahead: KTO also scores prompts with the answers of whichever rows share their step.
    """
    compared = [source for source in plan.sources if source.objective != "sft"]
    if not compared:
        return "none"
    tune, passes = plan.spec.tune, forecast(plan.spec, plan.sources).passes
    beside: ReferenceKind = "adapter" if tune.method == "lora" and not tune.also_train else "copy"
    if any(source.streamed or source.objective != "dpo" for source in compared):
        return beside
    ahead = sum(source.train.tokens for source in compared)
    trained = sum(source.train.tokens * passes[source.name] for source in compared)
    # Where they cost about the same, adapters that are turned off start sooner, and stored scores need less memory.
    return "stored" if trained > ahead * (1.2 if beside == "adapter" else 0.8) else beside
