"""The SSE, FastChat, Predict and Outlines formats.

Runs in the gateway. May import `api.http` and `frontend`, but no other API format.
"""
