"""The production engine. Of its modules, only `arguments` and `engine` import without vLLM."""
