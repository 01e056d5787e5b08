# The best recipe for 10 to 100 MB of text on a CPU: 2 x 128, for one epoch. About 45 seconds of one core for each MB.
model:
  class_path: litrig.lit_models.GPT
  init_args:
    form: modern
    layers: 2
    heads: 2
    width: 128
    inner: 576
    convolution: 3
    value_embeddings_every: 1
    attention_gate: true
    fused_loss: true
    optimizer: muon
    lr: 0.01
    embedding_lr_scale: 35
    head_lr_scale: 1.2
    weight_decay: 0.0
    beta1: 0.5
    beta2: 0.99
    eps: 1.0e-10
    muon_momentum: 0.9
    grad_clip: 0.0
    schedule: hold
    warmup_steps: 0
    decay_ratio: 0.65
    min_lr_ratio: 0.0
data:
  class_path: litrig.datamodules.TokenFiles
  init_args:
    tokenizer: bpe
    vocab_size: 4096
    context: 128
    batch_size: 16
    val_fraction: 0.02
    fit_val_tokens: 32768
trainer:
  max_epochs: 1
  val_check_interval: 500
  num_sanity_val_steps: 0
