# @package _global_
# Omnilingual CTC, with Meta's published fine-tuning settings, on 8 devices rather than 32.

defaults:
  - shared/ctc
  - device: gpu

checkpoint:
  save_interval: 1000
  save_interval_updates: 1000
  keep_interval_updates: 1

dataset:
  max_tokens: 960000
  validate_interval: 1000
  valid_subset: valid

distributed_training:
  distributed_world_size: 8

optimization:
  max_update: 20000
  lr: [0.00005]
  update_freq: [4]

model:
  w2v_path: ???
  mask_prob: 0.0
  mask_channel_prob: 0.0
  layerdrop: 0.1
  freeze_finetune_updates: 0
