"""The Conformer's metrics, and their table."""
