"""OpenAI's Responses API: whole, streamed, stored and in the background.

Runs in the gateway. May import `api.http`, `jobs` and `frontend`, but no other API format.
"""
