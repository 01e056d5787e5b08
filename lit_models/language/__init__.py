"""What the models of tokens share: sampling, metrics, the tokenizer and transformers' layouts."""
