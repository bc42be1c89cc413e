"""Who used what, what each key may still spend, and the keys that operators make over HTTP.

Runs in the gateway. May import `config` and `core`. It knows a store only as `tables.Tables`.
"""
