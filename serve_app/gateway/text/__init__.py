"""The text layer: everything between a client's text and token ids.

Runs in the gateway. May import `core`, `config` and `models`.
Only it imports tokenizers and jinja2, and never torch.
"""
