# @package _global_
# Adapts a fine-tuned English model to a few minutes of other speech, in minutes on a CPU.

defaults:
  - shared/ctc
  - device: gpu

common:
  log_interval: 10

checkpoint:
  save_interval: 1000

dataset:
  max_tokens: 320000
  valid_subset: valid

distributed_training:
  distributed_world_size: 1

optimization:
  max_update: 120
  lr: [0.0001]
  update_freq: [1]

model:
  w2v_path: facebook/wav2vec2-base-960h
  mask_prob: 0.2
  mask_channel_prob: 0.0
  layerdrop: 0.05
  freeze_finetune_updates: 0
