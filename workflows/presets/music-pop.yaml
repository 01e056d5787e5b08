# 4 x 128 with bar-aware tokens, for a few hundred sequenced pieces; give --data.path. Under an hour of one core.
model:
  class_path: litrig.lit_models.MusicTransformer
  init_args:
    layers: 4
    heads: 2
    width: 128
    inner: 512
    positions: rotary
    convolution: 5
    value_embeddings_every: 2
    attention_gate: true
    dropout: 0.1
    optimizer: muon
    lr: 0.007
    embedding_lr_scale: 10
    weight_decay: 0.3
    beta1: 0.7
    muon_momentum: 0.9
    schedule: hold
    warmup_steps: 50
    decay_ratio: 0.7
    min_lr_ratio: 0.005
data:
  class_path: litrig.datamodules.TokenFiles
  init_args:
    tokenization: remi
    context: 512
    batch_size: 4
    transpose: 5
    fit_val_tokens: 65536
trainer:
  max_steps: 5000
  val_check_interval: 1000
