# The tiny recursive model: 2 x 384, 6,684,672 parameters, for one epoch of your text. Needs a GPU.
model:
  class_path: litrig.lit_models.TRNTR
  init_args:
    layers: 2
    heads: 6
    width: 384
    inner: 1024
    recursion: true
    cycles: 2
    latent_steps: 2
    supervision_steps: 2
    lr: 1.0e-3
    warmup_ratio: 0.05
    tf32: true
data:
  class_path: litrig.datamodules.TokenFiles
  init_args:
    tokenizer: bpe
    vocab_size: 4096
    context: 512
    batch_size: 32
    val_fraction: 0.05
    test_fraction: 0.05
trainer:
  max_epochs: 1
  val_check_interval: 500
ema:
  decay: 0.999
