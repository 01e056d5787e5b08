"""The backtest verb: from a run's forecasts to positions, and from those to returns."""
