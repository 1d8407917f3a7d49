# Long-context training of a mixture of experts: experts and routers stay as they are, everything dense trains.
# docs/recipes.md has the hardware. Relative paths start at this file.
name: frozen-experts
model: deepseek-ai/DeepSeek-V4-Flash-Base  # Stored in FP8; it trains and is exported in bf16.
sources:
  - name: documents
    path: documents  # A folder written by `save_to_disk`, with a `text` column.
    holdout: 0
tune:
  method: full
  freeze: [experts, router]
train:
  max_length: 65536  # Shorter documents are packed together, and never attend to each other.
  batch_tokens: 524288
  learning_rate: 1e-5
  schedule: cosine
  warmup: 50
checkpoints: {every: 500, keep: 4}
compute:
  workers: 16
  sequence_parallel: 8
  precision: bf16
  activation_checkpointing: true
