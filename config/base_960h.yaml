# @package _global_
# A base model on 960 hours of speech, with fairseq's published settings.

defaults:
  - shared/ctc
  - shared/base
  - device: gpu

distributed_training:
  distributed_world_size: 8

optimization:
  max_update: 320000
  lr: [0.0001]

model:
  mask_prob: 0.5
  mask_channel_prob: 0.1
  layerdrop: 0.1
  freeze_finetune_updates: 0
