# Teaches a small chat model the voice and the facts of a made-up ferry line, with general text mixed in.
# Sized for two CPU cores. Run it with `make demo`, or: mixtune train examples/quickstart.yaml --output out/ferry
name: quickstart
model: HuggingFaceTB/SmolLM2-135M-Instruct
sources:
  - {name: ferry, path: ferry.jsonl, weight: 0.8, holdout: 8}
  - {name: general, path: general.jsonl, weight: 0.2, holdout: 32, replay: true}
mix:
  forgetting_budget: 0.02  # Loss on general text may rise by 2% at most. The weights above are only the start.
eval:
  prompts: ["Could my dog come along?", "What is the capital of France?"]
train:
  epochs: 3
  batch_tokens: 400
  learning_rate: 1e-3
