"""All that happens to a request before it reaches a replica, and to its tokens after they leave one.

Runs in the gateway. May import `protocol`, `media`, `models`, `config`, `policy`, `metrics` and `core`.
"""
