# Fine-tunes the GPT that --init_from names, at its own shape and with its own tokenizer, on your --data.path.
shape_from_init: true
model:
  class_path: litrig.lit_models.GPT
  init_args:
    lr: 1.0e-4
    weight_decay: 0.01
    warmup_ratio: 0.1
    min_lr_ratio: 0.1
    tf32: true
data:
  class_path: litrig.datamodules.TokenFiles
  init_args:
    context: 256
    batch_size: 2
    fit_val_tokens: 4096
trainer:
  max_steps: 100
  val_check_interval: 50
