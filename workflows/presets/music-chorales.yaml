# The best recipe for the JSB Chorales, over whole pieces; give --data.path their JSON file. Half an hour of one core.
model:
  class_path: litrig.lit_models.MusicTransformer
  init_args:
    layers: 4
    heads: 2
    width: 128
    inner: 384
    positions: rotary
    recent_tokens: 7
    voice_leading: true
    convolution: 5
    value_embeddings_every: 1
    attention_gate: true
    dropout: 0.2
    optimizer: muon
    lr: 0.007
    embedding_lr_scale: 5
    weight_decay: 0.6
    beta1: 0.7
    muon_momentum: 0.9
    schedule: hold
    warmup_steps: 50
    decay_ratio: 0.8
    min_lr_ratio: 0.25
data:
  class_path: litrig.datamodules.TokenFiles
  init_args:
    context: 1024
    batch_size: 2
    transpose: 5
trainer:
  max_steps: 3000
  val_check_interval: 500
ema:
  decay: 0.999
