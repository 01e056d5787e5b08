# The recipe of gpt-books at the shape and batch of gpt2-124m, for one epoch of your data. Needs a GPU. Unmeasured.
model:
  class_path: litrig.lit_models.GPT
  init_args:
    form: modern
    layers: 12
    heads: 12
    width: 768
    convolution: 3
    # Each table has as many weights as five blocks.
    value_embeddings_every: 4
    attention_gate: true
    vocab_multiple: 64
    optimizer: muon
    # The rate of gpt-books, divided by the root of the ratio of the widths.
    lr: 0.004
    embedding_lr_scale: 35
    head_lr_scale: 1.2
    weight_decay: 0.0
    beta1: 0.8
    beta2: 0.95
    eps: 1.0e-10
    muon_momentum: 0.95
    grad_clip: 1.0
    schedule: hold
    warmup_steps: 40
    decay_ratio: 0.65
    min_lr_ratio: 0.0
    tf32: true
    compile: true
data:
  class_path: litrig.datamodules.TokenFiles
  init_args:
    context: 1024
    batch_size: 8
    tokens_per_step: 131072
    fit_val_tokens: 1048576
trainer:
  max_epochs: 1
  val_check_interval: 250
