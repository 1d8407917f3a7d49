"""The real `openai` package, on the service with a stand-in for Ray."""

import openai
import pytest

from mixtune.runs.events import EvalEvent, SourceEval, StatusEvent
from mixtune.spec import parse_spec
from tests.service.site import step

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the SDK says so of all its fine-tuning methods

CORPUS = "hf://datasets/tests/general"


@pytest.fixture
def site(make_site):
    return make_site(default_replay=CORPUS)


@pytest.fixture
def sdk(http):
    return openai.OpenAI(base_url="http://127.0.0.1/v1", api_key="unused", http_client=http, max_retries=0)


@pytest.fixture
def create(sdk):
    file = sdk.files.wait_for_processing(sdk.files.create(file=b"rows", purpose="fine-tune").id)
    return lambda **fields: sdk.fine_tuning.jobs.create(**{"model": "a/b", "training_file": file.id, **fields})


@pytest.mark.parametrize("place", ["top", "method"])
def test_a_request_becomes_a_spec_and_reads_back(site, sdk, create, place):
    tuning = {"hyperparameters": {"n_epochs": 3, "batch_size": 8, "learning_rate_multiplier": 0.3}}
    validation = sdk.files.create(file=("valid.jsonl", b"rows"), purpose="fine-tune").id
    job = create(
        **(tuning if place == "top" else {"method": {"type": "supervised", "supervised": tuning}}),
        validation_file=validation,
        suffix="pirate",
        seed=7,
        metadata={"owner": "qa"},
        extra_body={"replay": {"path": CORPUS, "weight": 0.25}, "settings": {"compute.workers": 2}},
    )
    spec = site.job(job.id).spec
    assert spec["train"] == {"epochs": 3, "batch_examples": 8, "learning_rate": pytest.approx(6e-5)}
    assert spec["sources"][0].pop("objective", None) == {"top": None, "method": "sft"}[place]
    assert spec["sources"] == [
        {"name": "training", "path": job.training_file, "eval_path": validation, "weight": 0.75},
        {"name": "replay", "path": CORPUS, "replay": True, "weight": 0.25},
    ]
    assert (spec["name"], spec["seed"], spec["compute"]) == ("pirate", 7, {"workers": 2})

    openai.types.fine_tuning.FineTuningJob.model_validate(job.to_dict())
    assert job.method.supervised.hyperparameters.to_dict() == job.hyperparameters.to_dict() == tuning["hyperparameters"]
    assert sdk.fine_tuning.jobs.retrieve(job.id) == job


@pytest.mark.parametrize(("beta", "trained_with"), [(0.3, 0.3), ("auto", 0.1)])
def test_the_method_dpo_is_the_objective_of_the_training_file_alone(site, sdk, create, beta, trained_with):
    job = create(method={"type": "dpo", "dpo": {"hyperparameters": {"beta": beta, "n_epochs": 2}}})
    spec = parse_spec(site.job(job.id).spec)
    assert [source.objective for source in spec.sources] == ["dpo", None]
    assert (spec.sources[0].beta, spec.train.epochs) == (trained_with, 2)
    openai.types.fine_tuning.FineTuningJob.model_validate(job.to_dict())
    assert (job.method.type, job.method.dpo.hyperparameters.beta) == ("dpo", trained_with)

    site.reconcile()
    held_out = SourceEval(loss=0.6, loss_tokens=9, metrics={"preference_accuracy": 0.75})
    site.write(job.id, EvalEvent(step=1, sources={"training": held_out}))
    site.reconcile()
    assert sdk.fine_tuning.jobs.list_events(job.id).data[0].data["valid_preference_accuracy"] == 0.75


def test_the_multiplier_of_a_dpo_job_applies_to_the_rate_for_preferences(site, create):
    job = create(method={"type": "dpo", "dpo": {"hyperparameters": {"learning_rate_multiplier": 2}}})
    assert site.job(job.id).spec["train"]["learning_rate"] == pytest.approx(4e-5)
    assert job.method.dpo.hyperparameters.learning_rate_multiplier == 2


@pytest.mark.parametrize(("objective", "method"), [("dpo", "dpo"), ("sft", "supervised"), (None, "supervised")])
def test_without_a_method_a_job_shows_the_one_that_its_rows_decided(site, sdk, create, objective, method):
    job, first = create(), step(1)
    first.sources = {"training": first.sources["client"].model_copy(update={"objective": objective})}
    site.reconcile()
    site.write(job.id, StatusEvent(status="running"), first)
    site.reconcile()
    assert [one.method.type for one in (sdk.fine_tuning.jobs.retrieve(job.id), *sdk.fine_tuning.jobs.list())] == [
        method
    ] * 2


@pytest.mark.parametrize(("objective", "peak", "multiplier"), [("sft", 1e-3, 5), ("dpo", 2e-5, 1), (None, None, 1)])
def test_a_job_shows_the_multiplier_that_gives_the_rate_which_it_chose(site, sdk, create, objective, peak, multiplier):
    job, first = create(), step(1).model_copy(update={"peak_learning_rate": peak})
    assert job.hyperparameters.learning_rate_multiplier == "auto"
    first.sources = {"training": first.sources["client"].model_copy(update={"objective": objective})}
    site.reconcile()
    site.write(job.id, StatusEvent(status="running"), first)
    site.reconcile()
    assert sdk.fine_tuning.jobs.retrieve(job.id).hyperparameters.learning_rate_multiplier == multiplier


def test_the_operators_replay_applies_unless_it_is_turned_off(site, create):
    auto = {"n_epochs": "auto", "batch_size": "auto"}
    assert [source["path"] for source in site.job(create(hyperparameters=auto).id).spec["sources"]][1:] == [CORPUS]
    assert len(site.job(create(extra_body={"replay": False}).id).spec["sources"]) == 1


def test_what_is_not_supported_is_refused_by_name(create):
    supervised = {"type": "supervised", "supervised": {"hyperparameters": {"n_epochs": 2}}}
    for fields, param in [
        ({"method": {"type": "reinforcement", "reinforcement": {}}}, "method.type"),
        ({"method": {**supervised, "type": "dpo"}}, "method.supervised"),
        ({"method": {"type": "dpo", "dpo": {"hyperparameters": {"beta": 0}}}}, "method.dpo.hyperparameters.beta"),
        ({"method": {"type": "dpo", "dpo": {"hyperparameters": {"beta": 1e6}}}}, "method.dpo.hyperparameters.beta"),
        ({"integrations": [{"type": "wandb", "wandb": {"project": "p"}}]}, "integrations"),
        ({"hyperparameters": {"beta": 0.1}}, "hyperparameters.beta"),
        ({"hyperparameters": {"n_epochs": 0}}, "hyperparameters.n_epochs"),
        ({"hyperparameters": {"n_epochs": 1}, "method": supervised}, "hyperparameters.n_epochs"),
        ({"validation_file": "file-missing"}, "validation_file"),
        ({"extra_body": {"replay": "/somewhere/private"}}, "replay.path"),
        ({"extra_body": {"settings": {"model.trust_remote_code": True}}}, "model.trust_remote_code"),
    ]:
        with pytest.raises(openai.BadRequestError) as caught:
            create(**fields)
        assert caught.value.param == param


def test_jobs_are_listed_steered_and_followed(site, sdk, create):
    jobs = sdk.fine_tuning.jobs
    first, second, third = (create(metadata={"batch": name}).id for name in "aba")
    assert [job.id for job in jobs.list(limit=1)] == [third, second, first]
    assert [job.id for job in jobs.list(metadata={"batch": "a"})] == [third, first]
    assert [jobs.pause(third).status, jobs.resume(third).status] == ["paused", "queued"]
    site.reconcile()
    assert jobs.cancel(second).status == "cancelled"

    site.write(first, StatusEvent(status="running"), step(1, loss=2.5))
    site.save(first, 1, training=1.5)
    site.save(first, 10)
    site.succeed(first)
    done = jobs.retrieve(first)
    assert (done.status, done.fine_tuned_model, done.trained_tokens) == ("succeeded", f"job:{first}", 200)
    events = list(jobs.list_events(first, limit=2))
    assert [event.id for event in events] == [f"ftevent-{seq}" for seq in (5, 4, 3, 2, 1)]
    assert (events[3].type, events[3].data["train_loss"]) == ("metrics", 2.5)
    checkpoints = [(one.step_number, one.metrics.full_valid_loss) for one in jobs.checkpoints.list(first, limit=1)]
    assert checkpoints == [(10, None), (1, 1.5)]
    assert create(model=done.fine_tuned_model).status == "queued"

    site.end(third, "FAILED", 2, "Error: The file has no rows.")
    assert jobs.retrieve(third).error.message == "The file has no rows."
