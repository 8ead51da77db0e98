# @package _global_
# A base model on 10 hours of speech, with fairseq's published settings.

defaults:
  - shared/ctc
  - shared/base
  - device: gpu

checkpoint:
  save_interval: 50
  save_interval_updates: 10000
  keep_interval_updates: 1

dataset:
  validate_after_updates: 10000
  validate_interval: 50

distributed_training:
  distributed_world_size: 2

optimization:
  max_update: 20000
  lr: [0.00005]
  update_freq: [4]

model:
  mask_prob: 0.65
  mask_channel_prob: 0.5
  layerdrop: 0.05
  freeze_finetune_updates: 10000
