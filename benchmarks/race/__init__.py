"""Loss at equal tokens: litrig's recipes against nanochat's and a count model."""
