# GraphMERT from CodeBERT, with relation prediction, for 25 epochs of your graphs. Needs a GPU.
model:
  class_path: litrig.lit_models.GraphMERT
  init_args:
    pretrained: microsoft/codebert-base
    mlm_weight: 0.6
    decay_rate: 0.6
    lr: 4.0e-4
    weight_decay: 0.01
    beta2: 0.999
    warmup_ratio: 0.1
    min_lr_ratio: 0.0
    tf32: true
data:
  class_path: litrig.datamodules.ChainGraphs
  init_args:
    mnm: relation
    batch_size: 32
    num_workers: 4
trainer:
  max_epochs: 25
  accumulate_grad_batches: 2
checkpoint:
  every_n_epochs: 5
seed_everything: 42
