# @package _global_
# Another name for device=gpu.

common:
  bf16: true
