# @package _global_
# torch-xla, on every local device of the kind that PJRT_DEVICE names.

common:
  tpu: true
  bf16: true
