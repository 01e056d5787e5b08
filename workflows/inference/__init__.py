"""The verbs that use a trained model."""
