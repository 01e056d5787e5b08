# A tiny Music Transformer on synthetic piano pieces. About a minute on two cores, offline.
model:
  class_path: litrig.lit_models.MusicTransformer
  init_args:
    layers: 2
    heads: 2
    width: 64
    inner: 128
    recent_tokens: 4
    optimizer: muon
    lr: 0.008
    embedding_lr_scale: 5
    schedule: linear
    warmup_steps: 10
    min_lr_ratio: 0.02
data:
  class_path: litrig.datamodules.TokenFiles
  init_args:
    path: demo:midi
    context: 128
    batch_size: 8
    transpose: 3
trainer:
  max_steps: 600
  val_check_interval: 200
