"""The text layer: everything between a client's text and token ids.

Runs in the gateway. May import `core`, `config` and `models`.
It is the only part of the gateway that imports tokenizers and jinja2, and it never imports torch.
"""
