"""GraphMERT's metrics, tail search and pretrained start."""
