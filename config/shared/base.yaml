# @package _global_

dataset:
  max_tokens: 3200000
  valid_subset: dev_other

model:
  w2v_path: ???
