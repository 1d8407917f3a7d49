model: HuggingFaceTB/SmolLM2-135M-Instruct
sources:
  - {name: client, path: "s3://your-bucket/data/client.jsonl", weight: 0.45}
  - {name: pile, path: "hf://datasets/monology/pile-uncopyrighted", weight: 0.55, replay: true}
compute: {workers: 2, device: gpu}  # As many as the GPUs in ray-job.yaml.
