# @package _global_
# Granite CTC on about 10 hours. These settings are our own, and no run of this length was measured.

defaults:
  - shared/ctc
  - shared/tutorial
  - shared/recompute_on_tpu
  - device: gpu

checkpoint:
  save_interval: 1000
  save_interval_updates: 500
  keep_interval_updates: 1

dataset:
  max_tokens: 1920000
  validate_interval: 1000
  valid_subset: valid

distributed_training:
  distributed_world_size: 1

optimization:
  max_update: 3000
  lr: [0.00005]
  update_freq: [2]

model:
  mask_prob: 0.1
