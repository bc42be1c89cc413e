"""A client's task as checked requests in token ids, and their tokens as reply events.

Runs in the gateway. May import `text`, `metrics`, `config` and `core`.
"""
