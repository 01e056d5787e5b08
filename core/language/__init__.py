"""What the data and the model of a fine-tuning share: the pretrained model's files, and its chat template."""
