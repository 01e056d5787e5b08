"""Price bars: their shards, features and windows."""
