"""The OpenAI dialect, with vLLM's usual extras."""
