"""Messages and chat templates.

Runs in the gateway. May import `core` and the rest of `text`.
"""
