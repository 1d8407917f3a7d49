"""A real `mixtune serve` on a Ray with one CPU, which jobs and models have to share."""

import openai
import psutil
import pytest

from tests.service.chat.site import plain_answer
from tests.service.test_end_to_end import KEY, descendants, wait_for
from tests.support.models import END_OF_TURN_ID
from tests.support.programs import wait_until
from tests.support.runs import write_rows
from tests.support.service import ServiceProcess

QUESTION = [{"role": "user", "content": "What is 3 + 4?"}]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:deprecated")
def test_openais_sdk_goes_from_a_file_to_an_answer_whose_replica_is_replaced_and_makes_way(tiny_model, tmp_path):
    rows = [{"question": f"What is {n} + {n % 5}?", "answer": f"It is {n + n % 5}."} for n in range(20)]
    settings = {"admin_key": KEY, "embedded_cpus": 1, "allowed_paths": tiny_model}
    with ServiceProcess(tmp_path / "home", **settings) as service, service.client(KEY) as client:
        sdk = openai.OpenAI(base_url=f"{service.url}/v1", api_key=KEY, max_retries=0)
        file = sdk.files.create(file=write_rows(tmp_path / "rows.jsonl", rows), purpose="fine-tune")

        def tune(epochs):
            own = {"settings": {"self_replay": False, "compute.precision": "fp32"}}
            tuning = {"n_epochs": epochs, "batch_size": 10, "learning_rate_multiplier": 30}
            jobs = sdk.fine_tuning.jobs
            return jobs.create(model=str(tiny_model), training_file=file.id, hyperparameters=tuning, extra_body=own).id

        job = sdk.fine_tuning.jobs.retrieve(wait_for(client, tune(5), lambda job: job.status == "succeeded").id)

        def ask(**more):
            asked = {"model": job.fine_tuned_model, "messages": QUESTION, "temperature": 0, "max_tokens": 20}
            return sdk.chat.completions.create(**asked | more)

        expected = plain_answer(client.download(job.id, tmp_path / "model"), QUESTION, 20)[0]
        assert expected != plain_answer(tiny_model, QUESTION, 20)[0]
        assert ask().choices[0].message.content == expected
        assert "".join(chunk.choices[0].delta.content or "" for chunk in ask(stream=True)) == expected

        (worker,) = descendants(service, "ray::ChatModel")
        chunks = ask(stream=True, max_tokens=2000, logit_bias={END_OF_TURN_ID: -100})
        worker.kill()
        with pytest.raises(openai.APIError, match="ended during the answer"):
            list(chunks)
        assert ask().choices[0].message.content == expected

        replica = descendants(service, "ray::ChatModel") + descendants(service, "-m mixtune_trainers.serving")
        second = tune(100_000)
        wait_for(client, second, lambda job: job.step > 0)
        assert not psutil.wait_procs(replica, 30)[1]

        def refusal():
            with pytest.raises(openai.InternalServerError) as refused:
                ask(extra_query={"wait": 1})
            return refused.value.code == "model_waiting" and refused.value.message

        assert "none of the cluster's is free" in wait_until(refusal)
        client.cancel(second)
