"""How the loaders order samples, make batches and run workers."""
