# A tiny recursive model on the English help text that Python ships. About a minute on two cores, offline.
model:
  class_path: litrig.lit_models.TRNTR
  init_args:
    layers: 1
    heads: 2
    width: 64
    inner: 128
    optimizer: muon
    lr: 0.008
    embedding_lr_scale: 10
    weight_decay: 0.05
    schedule: linear
    warmup_steps: 10
data:
  class_path: litrig.datamodules.TokenFiles
  init_args:
    path: demo:text
    tokenizer: bpe
    vocab_size: 512
    context: 64
    batch_size: 12
    val_fraction: 0.05
    test_fraction: 0.05
trainer:
  max_steps: 600
  val_check_interval: 200
ema:
  decay: 0.99
