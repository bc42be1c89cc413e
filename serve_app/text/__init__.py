"""Between text and token ids: templates, tokenizers, stop strings, constraints, tool calls."""
