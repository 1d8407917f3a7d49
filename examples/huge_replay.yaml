# Full tuning of a 140B ternary model on a client's questions and answers, mixed with the Pile against forgetting.
# Steps with a non-finite gradient are skipped and reported. docs/recipes.md has the hardware.
name: huge-replay
model:
  path: /models/bitnet-140b  # The same folder on every node, or a storage URL. Not the packed release.
  trust_remote_code: true
sources:
  - name: client
    path: client_qa.jsonl
    template: "Question: {question}\nAnswer: {answer}"
    weight: 0.45
    holdout: 0
  - name: pile
    path: hf://datasets/monology/pile-uncopyrighted  # Streamed, never downloaded.
    weight: 0.55
    replay: true
mix:
  unit: examples
tune:
  method: full
train:
  max_length: 512
  batch_examples: 240
  learning_rate: 2e-6
  schedule: constant
  warmup: 0
checkpoints: {every: 100}
compute:
  workers: 48  # NVIDIA or AMD: whichever the cluster has.
