"""Estimates three unlike jobs from one earlier job, and then runs them, all through a real service.

python -m benchmarks.estimate DATA

It needs the machine alone, and fails unless each range holds the real duration.
"""

import argparse
import sys
import tempfile
from pathlib import Path
from typing import Any

import httpx2

from mixtune.client import Client
from mixtune.spec import parse_spec
from tests.support.programs import wait_until
from tests.support.service import ServiceProcess

EARLIER = "The earlier job: LoRA on GSM8K"


def specs(model: str, data: Path) -> dict[str, dict[str, Any]]:
    def spec(file: str, holdout: int, train: dict[str, int], **sections: Any) -> dict[str, Any]:
        source = {"path": str(data / file), "holdout": holdout}
        return {"model": model, "sources": [source], "train": train, "self_replay": False, **sections}

    brief = {"every": 1000, "max_new_tokens": 16}
    return {
        EARLIER: spec("gsm8k_test.jsonl", 4, {"steps": 6, "batch_examples": 6}, eval=brief),
        "LoRA on short labels, with five evaluations": spec(
            "banking77_test.csv", 77, {"steps": 15, "batch_examples": 16}
        ),
        "Full tuning on web text": spec(
            "c4_demo.jsonl",
            4,
            {"steps": 14, "batch_tokens": 1024, "max_length": 512},
            tune={"method": "full"},
            eval=brief,
        ),
        "DPO": spec("dpo_en_demo.json", 2, {"steps": 2, "batch_examples": 2, "max_length": 512}, eval=brief),
    }


def seconds_of(spec: dict[str, Any], client: Client) -> float:
    job_id = client.submit(parse_spec(spec), upload=False).id
    job = wait_until(lambda: (job := client.job(job_id)).finished_at and job, 3600, "the job", pause=2)
    assert job.status == "succeeded", job.reason
    return float(job.finished_at - job.started_at)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of the four files that `specs` names")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="one that has been downloaded")
    args = parser.parse_args()
    jobs, held = specs(args.model, data := args.data.resolve()), []
    earlier = jobs.pop(EARLIER)
    with (
        tempfile.TemporaryDirectory() as folder,
        ServiceProcess(Path(folder, "home"), allowed_paths=data) as service,
        service.client() as client,
    ):
        url = f"{service.url}/v1/jobs?dry_run=true"
        dry_runs = {name: httpx2.post(url, json=spec, timeout=None).json()["id"] for name, spec in jobs.items()}
        print(f"{EARLIER} took {seconds_of(earlier, client):.0f} s.", flush=True)
        estimates = {name: client.inspection(dry_run).estimate for name, dry_run in dry_runs.items()}
        for name, estimate in estimates.items():
            assert estimate, client.inspection(dry_runs[name])
            (low, high), seconds = estimate.seconds, seconds_of(jobs[name], client)
            held.append(low <= seconds <= high)
            print(f"{name}: estimated {low:.0f} to {high:.0f} s, took {seconds:.0f} s.", flush=True)
    sys.exit(not all(held))


if __name__ == "__main__":
    main()
