"""What the models of tokens share: sampling, metrics, the tokenizer and GPT-2's layout."""
