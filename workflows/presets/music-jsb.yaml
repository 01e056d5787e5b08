# The JSB Chorales, four voices a sixteenth; give --data.path their JSON file. About an hour of one core.
model:
  class_path: litrig.lit_models.MusicTransformer
  init_args:
    layers: 4
    heads: 4
    width: 128
    inner: 384
    positions: rotary
    recent_tokens: 7
    optimizer: muon
    lr: 0.005
    embedding_lr_scale: 5
    weight_decay: 0.15
    schedule: linear
    warmup_steps: 50
    min_lr_ratio: 0.005
data:
  class_path: litrig.datamodules.TokenFiles
  init_args:
    context: 256
    batch_size: 8
    transpose: 5
trainer:
  max_steps: 9000
  val_check_interval: 1000
