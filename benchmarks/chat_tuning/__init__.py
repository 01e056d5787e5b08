"""Fine-tunes SmolLM2 on WebNLG: against TRL, and under kills."""
