# GraphMERT from RoBERTa, trained to extract triples, on the sentences of your --data.path.
model:
  class_path: litrig.lit_models.GraphMERT
  init_args:
    pretrained: FacebookAI/roberta-base
    hgat_shared: true
    hgat_dropout: 0.1
    mlm_weight: 0.3
    lr: 6.0e-5
    head_lr_scale: 10
    weight_decay: 0.01
    beta2: 0.99
    schedule: linear
    warmup_ratio: 0.06
    min_lr_ratio: 0.0
    tf32: true
data:
  class_path: litrig.datamodules.ChainGraphs
  init_args:
    extract: true
    batch_size: 16
    mnm_rate: 0.25
trainer:
  max_steps: 1200
  val_check_interval: 300
checkpoint:
  monitor: val/triple_f1
  mode: max
