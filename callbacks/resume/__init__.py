"""The machinery of saving a run and resuming it exactly."""
