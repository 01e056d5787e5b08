"""What the models of tokens share: sampling, metrics and the tokenizer."""
