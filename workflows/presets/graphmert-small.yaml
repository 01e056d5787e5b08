# GraphMERT from scratch on this Python's standard library, or on your --data.path. Under 15 minutes on two cores.
model:
  class_path: litrig.lit_models.GraphMERT
  init_args:
    layers: 3
    heads: 2
    width: 128
    inner: 320
    dropout: 0.0
    mlm_weight: 0.3
    optimizer: muon
    lr: 0.006
    weight_decay: 0.05
    schedule: linear
    warmup_steps: 50
    min_lr_ratio: 0.02
data:
  class_path: litrig.datamodules.ChainGraphs
  init_args:
    path: demo:stdlib
    vocab_size: 4096
    test_fraction: 0.1
    batch_size: 16
    mnm_rate: 0.25
trainer:
  max_steps: 1800
  val_check_interval: 600
