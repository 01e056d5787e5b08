"""The verbs that show a run."""
