"""Anthropic's Messages API.

Runs in the gateway. May import `api.http` and `frontend`, but no other API format.
"""
