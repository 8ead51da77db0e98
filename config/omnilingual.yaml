# @package _global_
# Omnilingual CTC, with Meta's recommendation for a low-resource language, on 8 devices rather
# than 32. Each device takes Meta's 7,680,000 samples an update in 8 batches, to save memory.
# From a pre-trained W2V file Meta trains longer: set optimization.max_update=30000.

defaults:
  - shared/ctc
  - device: gpu

checkpoint:
  save_interval: 500
  save_interval_updates: 500
  keep_interval_updates: 1

dataset:
  max_tokens: 960000
  validate_interval: 500
  valid_subset: valid

distributed_training:
  distributed_world_size: 8

optimization:
  max_update: 5000
  lr: [0.00001]
  update_freq: [8]

model:
  w2v_path: ???
  mask_prob: 0.0
  mask_channel_prob: 0.0
  layerdrop: 0.1
  freeze_finetune_updates: 0
