"""What `compare` and `eval` measure: the error of tensors, and a language model's perplexity."""
