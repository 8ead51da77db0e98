# @package _global_
# A CPU without bf16 instructions uses fp32.

common:
  cpu: true
  bf16: true
