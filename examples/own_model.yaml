# Continued pretraining of a 108M nn.Module that is no transformers model, on a card of 4 GB.
#   mixtune train own_model.yaml --output runs/own_model
name: own-model
model:
  factory: own_gpt:build  # own_gpt.py, beside this file; it is sent to the workers.
  weights: pretrained.pt
  weights_key: model_state
  config_key: model_config
  tokenizer: tokenizer.model
sources:
  - name: corpus
    path: corpus.jsonl
    min_chars: 50
    overflow: split
    overlap: 0.5
    wait_for_rows: 200  # The file may still be growing.
    holdout: 0
tune:
  method: full
train:
  max_length: 512
  epochs: 3
  learning_rate: 5e-5
  min_learning_rate: 5e-6
  schedule: cosine
  betas: [0.9, 0.95]
  max_grad_norm: 0.5
checkpoints: {every: epoch}
compute:
  precision: fp32  # Or fp16.
