# GraphMERT from MiniLM, trained to extract triples from the sentences of your --data.path. Under an hour on one core.
model:
  class_path: litrig.lit_models.GraphMERT
  init_args:
    pretrained: sentence-transformers/all-MiniLM-L12-v2
    hgat_shared: true
    hgat_dropout: 0.1
    mlm_weight: 0.3
    lr: 2.0e-4
    head_lr_scale: 5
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
    batch_size: 10
    mnm_rate: 0.25
trainer:
  max_steps: 900
  val_check_interval: 300
checkpoint:
  monitor: val/triple_f1
  mode: max
