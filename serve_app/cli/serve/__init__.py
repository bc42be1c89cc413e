"""`forebay serve`: serve what a `vllm serve` command line describes.

Runs in the command line. May import every package.
"""

from typing import Annotated

import typer

# vLLM's parser differs from Typer's, so the words are handed over as they are.
CONTEXT = {"ignore_unknown_options": True}


def serve(
    context: typer.Context,
    words: Annotated[list[str] | None, typer.Argument(metavar="MODEL... [FLAGS]")] = None,
) -> None:
    """Serve a model, given the command line of `vllm serve`. Several models take turns on the GPUs.

    Each of vLLM's flags is honoured, refused by name, or named as ignored. Forebay adds these:

    \b
    --min-replicas N   The fewest replicas. By default 1, or 0 for several models. 0 lets a model rest.
    --max-replicas N   The most replicas. By default, the same as the fewest.
    --engine NAME      vllm, transformers or simulated. By default vllm with a GPU, else transformers.
    --gpus N           Use N of this machine's GPUs, or give N logical ones to an engine that needs none.
    --print-config     Write the equivalent Serve config, and start nothing.
    --allow-anonymous  With no API key, let anyone who can reach the server call it.

    It listens on 127.0.0.1 unless --host says otherwise. Beyond that, it needs a key or --allow-anonymous.
    """
    from serve_app.cli.serve.run import run

    if not words or "-h" in words:
        print(context.get_help())
    else:
        run(words)
