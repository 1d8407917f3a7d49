# Teaches a small chat model the voice and the facts of a made-up ferry line, and keeps its other answers.
# Sized for two CPU cores. Run it with `make demo`, or: mixtune train examples/quickstart.yaml --output out/ferry
name: quickstart
model: HuggingFaceTB/SmolLM2-135M-Instruct
sources:
  - {path: ferry.jsonl, holdout: 8}
train: {epochs: 4, batch_examples: 10}  # Half the steps that mixtune would choose, to end sooner.
eval:
  prompts: ["Could my dog come along?", "What is the capital of France?"]
