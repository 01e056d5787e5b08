# A Conformer for some years of daily bars of many tickers. Small and short, since such data is mostly noise.
model:
  class_path: litrig.lit_models.Conformer
  init_args:
    layers: 1
    heads: 2
    width: 32
    inner: 64
    kernel: 7
    dropout: 0.1
    lr: 0.001
    weight_decay: 0.1
data:
  class_path: litrig.datamodules.MarketShards
  init_args:
    lookback: 64
    horizons: [1, 5, 20]
    batch_size: 256
trainer:
  max_steps: 300
  val_check_interval: 100
