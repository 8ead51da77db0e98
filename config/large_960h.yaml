# @package _global_
# A large model on 960 hours of speech, with fairseq's published settings.

defaults:
  - shared/ctc
  - shared/large
  - device: gpu

distributed_training:
  distributed_world_size: 24

optimization:
  max_update: 320000
  lr: [0.00003]

model:
  mask_prob: 0.5
  mask_channel_prob: 0.25
