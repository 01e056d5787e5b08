"""Training with weights and optimizers sharded over the ranks, and its checkpoints."""
