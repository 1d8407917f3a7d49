# A very small adapter on a chat model, which stops when it no longer gains and delivers its best checkpoint.
name: chat-lora
model: mistralai/Mistral-7B-Instruct-v0.3
sources:
  - name: chats
    path: chats.jsonl  # `turns` rows and `instruction`/`response` rows, in any order.
    train_on: all  # Or `answers`.
    overflow: truncate_left
    holdout: 0.1
tune:
  rank: 1
  alpha: 2
  dropout: 0.1
  targets: [q_proj, v_proj]
train:
  max_length: 512
  epochs: 3
eval:
  every: 0.2
  patience: 2
  min_improvement: 0.05
  select: best
