"""RunPod's job API, and the handler for its worker loop.

Runs in the gateway and `forebay runpod-worker`. May import `api.http`, `jobs` and `frontend`, but no other
API format.
"""
