# A tiny GraphMERT on five packages of this Python's standard library. About a minute on two cores, offline.
model:
  class_path: litrig.lit_models.GraphMERT
  init_args:
    layers: 2
    heads: 2
    width: 64
    inner: 128
    dropout: 0.0
    mlm_weight: 0.3
    optimizer: muon
    lr: 0.005
    schedule: linear
    warmup_steps: 20
data:
  class_path: litrig.datamodules.ChainGraphs
  init_args:
    path: demo:code
    vocab_size: 2048
    batch_size: 16
    mnm_rate: 0.25
trainer:
  max_steps: 500
  val_check_interval: 250
