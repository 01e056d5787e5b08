# GraphMERT at the paper's size, 12 x 512 from scratch, with whole tails and the span boundary loss. Needs a GPU.
model:
  class_path: litrig.lit_models.GraphMERT
  init_args:
    layers: 12
    heads: 8
    width: 512
    inner: 2048
    mlm_weight: 0.5
    span_boundary: true
    copy_from_text: false
    lr: 4.0e-4
    weight_decay: 0.01
    warmup_steps: 500
    min_lr_ratio: 0.025
    tf32: true
data:
  class_path: litrig.datamodules.ChainGraphs
  init_args:
    mnm: tail
    vocab_size: 30522
    batch_size: 64
    num_workers: 4
trainer:
  max_epochs: 25
  accumulate_grad_batches: 2
