"""The CPU engine: Transformers' models under a batching loop of our own."""
