# @package _global_
# What `w2v train` plans from: a short run of the whole model, until validation stops improving.
# It sets the layers, the batch, the rates and the regularisation for the data and the time.

defaults:
  - device: gpu

common:
  log_format: json
  log_interval: 25

checkpoint:
  no_epoch_checkpoints: true
  best_checkpoint_metric: cer
  save_interval: 1000000

task:
  _name: static_audio_finetuning
  data: ???
  labels: ltr
  normalize: null # as the checkpoint

dataset:
  num_workers: 6 # or fewer, on a rank with few cores
  max_tokens: 320000
  max_tokens_valid: 320000
  valid_subset: valid
  validate_interval: 1000000
  validate_interval_updates: 200

distributed_training:
  distributed_world_size: 1

criterion:
  _name: static_ctc
  build_lm: true

optimization:
  lr: [0.0001]
  update_freq: [1]
  sentence_avg: false
  clip_norm: 1.0

optimizer:
  _name: adam
  adam_betas: (0.8,0.95)
  adam_eps: 1e-08
  weight_decay: 0.0

lr_scheduler:
  _name: planned

model:
  _name: static_wav2vec_ctc
  w2v_path: ???
  compile: auto
  checkpoint_activations: false
  freeze_finetune_updates: 0
  activation_dropout: 0.0
  layerdrop: 0.0
  apply_mask: true
  mask_channel_length: 64
  mask_prob: 0.0
  mask_channel_prob: 0.0
