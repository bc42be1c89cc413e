"""The HTTP surface: the FastAPI app and its dialects."""
