# @package _global_
# Only a language's adapters and output layer, on about 4 hours, after Hugging Face's MMS tutorial.
# Unlike that, it decays exponentially and takes up to 160 s of audio an update.

defaults:
  - shared/ctc
  - shared/tutorial
  - device: gpu

checkpoint:
  save_interval: 1000
  save_interval_updates: 100
  keep_interval_updates: 1

dataset:
  max_tokens: 640000
  validate_interval: 1000
  valid_subset: valid

distributed_training:
  distributed_world_size: 1

optimization:
  max_update: 400
  lr: [0.001]
  update_freq: [4]

model:
  mask_prob: 0.05
