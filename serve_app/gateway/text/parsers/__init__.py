"""How each model family writes reasoning and tool calls, and reading them from a reply.

Runs in the gateway. May import `core` and `config`.
"""
