# litrig writes this file at every fit.
seed_everything: 7
model:
  class_path: tests.released.their_project.Regression
  init_args:
    lr: 0.01
trainer:
  max_steps: -1
  max_epochs: 3
  accumulate_grad_batches: 2
  precision: 32-true
