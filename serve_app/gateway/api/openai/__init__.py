"""OpenAI's API, with vLLM's usual extras.

Runs in the gateway. May import `api.http`, `jobs` and `frontend`, but no other API format.
"""
