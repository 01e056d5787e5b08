# The Conformer at its best on the direction of the next few minute bars. About 5 minutes on one core.
model:
  class_path: litrig.lit_models.Conformer
  init_args:
    layers: 2
    heads: 2
    width: 32
    inner: 64
    kernel: 7
    mirror: true
    direction_weight: 4.0
    lr: 0.003
    min_lr_ratio: 0.0
    weight_decay: 0.1
data:
  class_path: litrig.datamodules.MarketShards
  init_args:
    lookback: 16
    horizons: [1, 3, 5]
    batch_size: 256
    fit_val_windows: 32768
trainer:
  max_steps: 3000
  val_check_interval: 1000
