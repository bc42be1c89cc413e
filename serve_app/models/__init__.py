"""A model's files: fetching them from the hub or a bucket, and what they say of the model.

Runs in the gateway, the worker and the command line. May import `core` and `config`, and never torch.
"""
