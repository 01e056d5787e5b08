"""The share of wall time that goes into steps which count, with a fault every minute."""
