"""transformers, sentence-transformers and peft: loading their models, and compiling them."""
