"""`forebay plan`: from models and a GPU type to a config that fits.

Runs in the command line. May import every package.
"""

import json
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from serve_app.config.gpus import NODE_GPUS


def plan(
    models: Annotated[list[str], Argument(help="Hugging Face ids, or folders that hold config.json.")],
    gpu: Annotated[str, Option(help="T4, L4, A10G, L40S, A100, H100 or H200.")],
    memory_gib: Annotated[
        float | None, Option(min=1, max=1024, help="For a larger GPU of that name: 80 for an 80 GB A100.")
    ] = None,
    gpus_per_replica: Annotated[
        int | None, Option(min=1, help="By default 1, or several nodes' if no one node holds the model.")
    ] = None,
    gpus_per_node: Annotated[int, Option(min=1, max=64, help="A replica with more spans nodes.")] = NODE_GPUS,
    context_tokens: Annotated[
        int | None, Option(min=1, help="By default the model's own, or less if the cache is short.")
    ] = None,
    request_tokens: Annotated[int, Option(min=1, help="A usual request, prompt and reply together.")] = 1024,
    slots: Annotated[int | None, Option(min=1, help="By default, what the cache suits.")] = None,
    dtype: Annotated[str | None, Option(help="float16, bfloat16 or float32.")] = None,
    kv_cache_dtype: Annotated[str | None, Option(help="fp8 doubles the KV cache.")] = None,
    quantization: Annotated[str | None, Option(help="Quantise while loading, such as fp8.")] = None,
    gpu_memory_utilization: Annotated[float | None, Option(help="vLLM's share of the GPU.")] = None,
    text_only: Annotated[bool, Option("--text-only", help="Leave a vision model's encoder out.")] = False,
    image_processor: Annotated[
        str | None, Option(help="""Settings that size images, such as '{"max_pixels": 1000000}'.""")
    ] = None,
    lora: Annotated[bool, Option("--lora", "--enable-lora", help="Keep memory for adapters.")] = False,
    max_loras: Annotated[int | None, Option(min=1, help="Adapters that run at once. By default 8.")] = None,
    max_lora_rank: Annotated[int | None, Option(min=1, max=512, help="By default 16.")] = None,
    revision: Annotated[str | None, Option(help="A branch, tag or commit on the hub.")] = None,
    min_replicas: Annotated[
        int | None, Option(min=0, help="0 lets a model rest. By default 1, or 0 for several.")
    ] = None,
    max_replicas: Annotated[int | None, Option(min=1, help="By default 4, or the minimum if more.")] = None,
    tokens_per_second: Annotated[
        int | None,
        Option(min=1, max=10**7, help="Of a full replica, to size the gateways. By default 40 a slot."),
    ] = None,
    kuberay: Annotated[bool, Option("--kuberay", help="Write a RayService.")] = False,
    helm: Annotated[bool, Option("--helm", help="Write values for the Helm chart.")] = False,
    output: Annotated[Path | None, Option("--output", "-o", help="By default, standard output.")] = None,
) -> None:
    """Work out whether models fit a GPU type and how many GPUs they need, and write a config."""
    from serve_app.cli.plan.kuberay import chart_values, ray_service
    from serve_app.cli.plan.pool import describe_pool
    from serve_app.cli.plan.proposal import PlanOptions, propose, serve_config_of
    from serve_app.cli.plan.report import as_yaml, describe
    from serve_app.core.errors import ConfigError

    if kuberay and helm:
        raise typer.BadParameter("it cannot go with --kuberay. Keep one.", param_hint="--helm")
    arguments = {
        "dtype": dtype,
        "kv_cache_dtype": kv_cache_dtype,
        "quantization": quantization,
        "gpu_memory_utilization": gpu_memory_utilization,
    }
    entry = {  # in the order in which the config shows them
        "model": None,
        "name": None,
        "revision": revision,
        "engine": "vllm",
        "task": None,
        "gpu": gpu,
        "gpus_per_replica": None,
        "nodes_per_replica": None,
        "context_tokens": context_tokens,
        "slots": slots,
        "prefill_tokens": None,
        "max_images": 0 if text_only else None,
        "image_processor": None if image_processor is None else _processor_settings(image_processor),
        "lora": True if lora or max_loras or max_lora_rank else None,
        "max_loras": max_loras,
        "max_lora_rank": max_lora_rank,
        "vllm": {k: v.lower() if isinstance(v, str) else v for k, v in arguments.items() if v is not None},
    }
    min_replicas = int(len(models) == 1) if min_replicas is None else min_replicas
    options = PlanOptions(
        entry=entry,
        memory_gib=memory_gib,
        gpus=gpus_per_replica,
        node_gpus=gpus_per_node,
        request_tokens=request_tokens,
        tokens_per_second=tokens_per_second,
        min_replicas=min_replicas,
        max_replicas=max_replicas or max(4, min_replicas),
        neighbours=len(models) - 1,
    )
    try:
        proposals = [propose(model, options) for model in models]
        document = serve_config_of(proposals, options)
        if options.neighbours:
            figures = describe_pool(proposals, min_replicas)
        else:
            figures = describe(models[0], proposals[0], request_tokens)
        if kuberay or helm:
            document = (chart_values if helm else ray_service)(document, proposals[0].setup.gpu.memory_gib)
        # The figures are comments, so that the output is a config as it stands.
        text = "".join(f"# {line}\n" for line in figures) + as_yaml(document)
        if output is not None:
            output.write_text(text, encoding="utf-8")
            command = "kubectl apply -f" if kuberay else "forebay up"
            if not kuberay and any(each.entry.get("nodes_per_replica", 1) > 1 for each in proposals):
                command = "serve deploy"
            if helm:
                command = "helm install forebay deploy/helm/forebay -f"
            text = "\n".join([*figures, f"Wrote {output}. Start it with: {command} {output}\n"])
    except (ConfigError, OSError) as error:
        typer.echo(f"forebay plan: {str(error).rstrip('.')}.", err=True)
        raise typer.Exit(1) from None
    typer.echo(text, nl=False)


def _processor_settings(text: str) -> dict[str, Any]:
    with suppress(ValueError):
        if isinstance(given := json.loads(text), dict):
            return given
    raise typer.BadParameter("expected a JSON object.", param_hint="--image-processor")
