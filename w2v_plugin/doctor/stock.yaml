# @package _group_
# Stock fairseq's counterpart of config/base_100h.yaml. speed.py sets the rest for both.

common:
  log_format: json

task:
  _name: audio_finetuning
  data: ???
  labels: ltr
  normalize: true
  # With true it wants pre-training settings, to draw masks that its CTC model never reads.
  tpu: false

dataset:
  # The default of 8 would cut its batches to well under max_tokens.
  required_batch_size_multiple: 1

criterion:
  _name: ctc
  zero_infinity: true

optimization:
  max_update: 80000
  lr: [0.00003]
  sentence_avg: true

optimizer:
  _name: adam
  adam_betas: (0.9,0.98)
  adam_eps: 1e-08

lr_scheduler:
  _name: tri_stage
  phase_ratio: [0.1, 0.4, 0.5]
  final_lr_scale: 0.05

model:
  _name: wav2vec_ctc
  w2v_path: ???
  apply_mask: true
  feature_grad_mult: 0.0
  freeze_finetune_updates: 0
  mask_prob: ???
  mask_length: ???
  mask_channel_prob: ???
  mask_channel_length: ???
  activation_dropout: ???
  attention_dropout: ???
  dropout: ???
  final_dropout: ???
  layerdrop: ???
