"""Chain graphs: their storage, masking and baselines."""
