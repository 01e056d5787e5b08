"""Opens trained models, and exports them."""
