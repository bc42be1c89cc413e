"""The production engine. It drives vLLM through `AsyncLLM`, and only `hooks/` touches vLLM's internals.

Runs in the worker and in vLLM's own processes. May import what `engines` may.
"""
