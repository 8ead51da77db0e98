# @package _global_
# A GPU without bf16 uses fp16, and a machine without a GPU uses its CPU.

common:
  bf16: true
