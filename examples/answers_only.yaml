# Goes on from the run of own_model.yaml, and trains only the solutions in rows that hold a problem and its solution.
name: answers-only
model: runs/own_model  # Brings its factory and tokenizer along.
sources:
  - name: problems
    path: problems.jsonl
    answer_markers: ["### Solution:", "### Answer:"]
    holdout: 0
tune:
  method: full
train:
  max_length: 512
  learning_rate: 3e-6
  min_learning_rate: 3e-7
  epochs: 30  # Or 2,000 steps, whichever comes first.
  steps: 2000
