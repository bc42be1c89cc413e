"""The life of a request, free of HTTP and Ray."""
