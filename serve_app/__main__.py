"""`python -m serve_app` is the `forebay` command."""

from serve_app.cli.main import main

main()
