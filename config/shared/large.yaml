# @package _global_

dataset:
  max_tokens: 1280000
  valid_subset: dev_other

model:
  w2v_path: ???
  layerdrop: 0.1
  freeze_finetune_updates: 10000
