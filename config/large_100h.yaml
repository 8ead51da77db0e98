# @package _global_
# A large model on 100 hours of speech, with fairseq's published settings.

defaults:
  - shared/ctc
  - shared/large
  - device: gpu

distributed_training:
  distributed_world_size: 4

optimization:
  max_update: 80000
  lr: [0.00003]
  update_freq: [5]

model:
  mask_prob: 0.5
  mask_channel_prob: 0.5
