# @package _global_
# A base model on 100 hours of speech, with fairseq's published settings.

defaults:
  - shared/ctc
  - shared/base
  - device: gpu

distributed_training:
  distributed_world_size: 2

optimization:
  max_update: 80000
  lr: [0.00003]
  update_freq: [4]

model:
  mask_prob: 0.65
  mask_channel_prob: 0.5
  layerdrop: 0.1
  freeze_finetune_updates: 0
