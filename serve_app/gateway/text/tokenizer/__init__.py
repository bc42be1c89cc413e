"""Text to token ids and back, and stop strings.

Runs in the gateway. May import `core`.
"""
