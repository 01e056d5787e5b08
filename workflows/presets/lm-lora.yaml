# Trains a LoRA adapter for the language model that --model.pretrained names, on the chats or text of your --data.path.
model:
  class_path: litrig.lit_models.PretrainedLM
  init_args:
    lr: 2.0e-4
    weight_decay: 0.0
    beta2: 0.999
    warmup_ratio: 0.05
    tf32: true
data:
  class_path: litrig.datamodules.ExampleFiles
samples:
  held_out: 2
trainer:
  max_steps: 200
  val_check_interval: 50
