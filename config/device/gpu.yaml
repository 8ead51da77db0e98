# @package _global_
# On a Mac this is Apple's GPU. A GPU without bf16 uses fp16,
# and a machine without a GPU uses its CPU.

common:
  bf16: true
