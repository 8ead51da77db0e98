# @package _global_
# A base model on 10 minutes of speech, with fairseq's published settings.

defaults:
  - shared/ctc
  - shared/base
  - device: gpu

checkpoint:
  save_interval: 1000
  save_interval_updates: 50
  keep_interval_updates: 1

dataset:
  validate_after_updates: 10000
  validate_interval: 1000

distributed_training:
  distributed_world_size: 2

optimization:
  max_update: 13000
  lr: [0.00005]
  update_freq: [4]

model:
  mask_prob: 0.65
  mask_channel_prob: 0.25
  layerdrop: 0.1
  freeze_finetune_updates: 10000
