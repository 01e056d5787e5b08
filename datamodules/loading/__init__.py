"""How the loaders order samples and make batches."""
