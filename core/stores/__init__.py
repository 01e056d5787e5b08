"""The places that hold a run's backup. ``store.py`` has their interface, and ``addresses.py`` picks one by its URL."""
