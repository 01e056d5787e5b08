"""What fine-tuning a pretrained model takes: its network, and the way in which it is exported."""
