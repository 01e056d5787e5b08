# The Music Transformer at the paper's size, 6 x 512 over 2,048 events, for your MIDI files. Needs a GPU.
model:
  class_path: litrig.lit_models.MusicTransformer
  init_args:
    layers: 6
    heads: 8
    width: 512
    inner: 2048
    positions: relative
    max_distance: 1024
    dropout: 0.1
    lr: 3.0e-4
    weight_decay: 0.01
    warmup_ratio: 0.02
    min_lr_ratio: 0.003
    tf32: true
    activation_checkpointing: true
data:
  class_path: litrig.datamodules.TokenFiles
  init_args:
    context: 2048
    batch_size: 4
    transpose: 3
    time_stretch: 0.05
    fit_val_tokens: 1048576
trainer:
  max_epochs: 200
  accumulate_grad_batches: 4
checkpoint:
  every_n_epochs: 5
early_stopping:
  patience: 10
  min_delta: 0.001
