"""The types and protocols that the other packages share."""
