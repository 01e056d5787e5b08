# litrig writes this file at every fit.
seed_everything: 0
trainer:
  accelerator: cpu
  strategy: auto
  devices: auto
  num_nodes: 1
  precision: null
  logger: null
  callbacks: null
  fast_dev_run: false
  max_epochs: null
  min_epochs: null
  max_steps: 10
  min_steps: null
  max_time: null
  limit_train_batches: null
  limit_val_batches: null
  limit_test_batches: null
  limit_predict_batches: null
  overfit_batches: 0.0
  val_check_interval: 3
  check_val_every_n_epoch: 1
  num_sanity_val_steps: null
  log_every_n_steps: 1
  enable_checkpointing: null
  enable_progress_bar: null
  enable_model_summary: null
  accumulate_grad_batches: 2
  gradient_clip_val: null
  gradient_clip_algorithm: null
  deterministic: null
  benchmark: null
  inference_mode: true
  use_distributed_sampler: true
  profiler: null
  detect_anomaly: false
  barebones: false
  plugins: null
  sync_batchnorm: false
  reload_dataloaders_every_n_epochs: 0
  default_root_dir: null
  enable_autolog_hparams: true
  model_registry: null
model:
  class_path: litrig.lit_models.MusicTransformer
  init_args:
    layers: 1
    heads: 2
    width: 8
    inner: 16
    positions: relative
    max_distance: null
    recent_tokens: 2
    dropout: 0.1
    vocab_size: null
    context: null
    period: null
    lr: 0.008
    optimizer: muon
    weight_decay: 0.1
    beta1: 0.9
    beta2: 0.95
    eps: 1.0e-08
    muon_momentum: 0.95
    embedding_lr_scale: 5.0
    head_lr_scale: 1.0
    grad_clip: 1.0
    schedule: linear
    warmup_steps: 2
    warmup_ratio: 0.05
    min_lr_ratio: 0.02
    schedule_steps: null
    tf32: false
    compile: false
    activation_checkpointing: false
data:
  class_path: litrig.datamodules.TokenFiles
  init_args:
    path: /tmp/litrig-fixtures/prepared/midi
    context: 16
    batch_size: 3
    tokens_per_step: null
    num_workers: 0
    tokenizer: null
    vocab_size: null
    fit_val_tokens: 64
    val_fraction: 0.1
    test_fraction: 0.0
    encoding: utf-8
    transpose: 3
    time_stretch: 0.1
init_from: null
shape_from_init: false
checkpoint:
  every_minutes: 10.0
  every_n_steps: null
  every_n_epochs: null
  keep_last: 1
  monitor: null
  mode: null
  every_shard: false
hub:
  repo_id: null
  allow_public: false
  delete_superseded: false
  grace_seconds: 120.0
  min_commit_seconds: 60.0
  status_minutes: 3.0
  timeout_seconds: 60.0
wandb:
  project: null
  entity: null
  name: null
  tags: null
heartbeat:
  every_seconds: 5.0
  stuck_minutes: 10.0
ema:
  decay: null
  warmup: 10.0
early_stopping:
  patience: null
  min_delta: 0.0
  monitor: val/loss
  mode: null
optimizer: null
lr_scheduler: null
