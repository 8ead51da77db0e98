# @package _global_
# Another name for device=tpu.

common:
  tpu: true
  bf16: true
