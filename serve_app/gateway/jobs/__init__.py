"""What is stored and resumed: jobs, responses, batches and files, each a record with numbered events.

Runs in the gateway. May import `frontend`, `accounts`, `config` and `core`. Only it imports SQLite and Redis.
"""
