"""A request's images: finding, fetching and checking them, and giving them their place in the prompt.

Runs in the gateway. May import `media`, `text` and below. Pillow and aiohttp are imported on first use.
"""
