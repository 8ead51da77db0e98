# @package _global_
# w2v-BERT 2.0 on about 10 hours, after the Hugging Face tutorial that its model card links.
# Unlike that, it adds no adapter, decays exponentially and takes up to 160 s of audio an update.

defaults:
  - shared/ctc
  - shared/tutorial
  - shared/recompute_on_tpu
  - device: gpu

checkpoint:
  save_interval: 1000
  save_interval_updates: 200
  keep_interval_updates: 1

dataset:
  max_tokens: 640000
  validate_interval: 1000
  valid_subset: valid

distributed_training:
  distributed_world_size: 1

optimization:
  max_update: 1200
  lr: [0.00005]
  update_freq: [4]

model:
  mask_prob: 0.0
  conv_dropout: 0.1
