"""The plan as text."""

from typing import Any

import yaml

from serve_app.cli.plan.proposal import Proposal
from serve_app.sizing.families import BeyondFormula
from serve_app.sizing.memory import GIB


def describe(model: str, proposal: Proposal, request_tokens: int) -> list[str]:
    setup, sized = proposal.setup, proposal.budget
    title = f"{model} on {setup.gpus} x {setup.gpu.name} ({setup.gpu.memory_gib:g} GiB)"
    if (nodes := proposal.entry.get("nodes_per_replica", 1)) > 1:
        title += f" on {nodes} nodes (-tp {setup.tensor_gpus} -pp {setup.pipeline_parallel_size})"
    if isinstance(sized, BeyondFormula):
        return [
            title,
            f"Not sized: {' '.join(str(sized).split())}.",
            "The config is a starting point. vLLM reports the real KV cache when a replica starts.",
        ]
    each = " on each GPU" if setup.gpus > 1 else ""
    rows = {
        "Parameters": f"{sized.shape.parameters / 1e9:.2f} billion",
        "Usable memory": f"{sized.usable_bytes / GIB:.2f} GiB{each}",
        "Weights": f"{sized.weight_bytes / GIB:.2f} GiB{each}",
        "Working memory": f"{sized.working_bytes / GIB:.2f} GiB{each} (an allowance)",
    }
    if parameters := sized.shape.vision_parameters:
        rows["Vision encoder"] = f"{parameters / 1e9:.2f} billion of the parameters"
        largest = f"up to {setup.image_tokens:,} tokens each" if setup.image_tokens else "of an unknown size"
        rows["Images"] = f"{sized.image_bytes / GIB:.2f} GiB of the working memory, for images {largest}"
    if sized.adapter_bytes:
        held = f"{setup.adapter_slots} of rank {setup.adapter_rank}"
        rows["Adapters"] = f"{sized.adapter_bytes / GIB:.2f} GiB{each}, for {held}"
    if not sized.shape.cached_layers:
        rows["KV cache"] = "none: an encoder keeps no cache"
    else:
        context = setup.context_tokens or sized.shape.context_tokens
        lengths = sorted({min(request_tokens, context), context})
        fits = (f"{min(setup.slots, int(sized.requests_of(n)))} of {n:,} tokens" for n in lengths)
        rows["KV cache a token"] = f"{sized.kv_bytes_per_token:,} bytes{each}"
        if state_bytes := sized.layout.state_bytes:
            rows["Recurrent state"] = f"{state_bytes / 2**20:,.0f} MiB a request{each}"
        rows["KV cache"] = f"{sized.kv_tokens:,} tokens"
        rows["Context"] = f"{context:,} tokens, of the model's {sized.shape.longest_context_tokens:,}"
        rows["Requests that fit"] = f"{', or '.join(fits)} ({setup.slots} slots)"
        for window, token_bytes in sized.layout.token_bytes.items():
            if 0 < window < context:
                share = token_bytes / sized.kv_bytes_per_token
                rows["Sliding window"] = f"{window:,} tokens, for {share:.0%} of a token's cache"
        rate = proposal.replica_tokens_per_s
        rows["Gateways"] = f"{proposal.gateways} for all replicas at {rate:,} tokens/s each (assumed)"
    return [f"{title}, calculated:", *(f"  {name:<19}{value}" for name, value in rows.items())]


class _Dumper(yaml.SafeDumper):
    """Writes YAML as people do: lists indented, text of several lines as a block, no aliases."""

    def increase_indent(self, flow: bool = False, indentless: bool = False) -> None:
        super().increase_indent(flow, False)

    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_text(self, text: str) -> yaml.ScalarNode:
        return self.represent_scalar("tag:yaml.org,2002:str", text, style="|" if "\n" in text else None)


_Dumper.add_representer(str, _Dumper.represent_text)


def as_yaml(document: Any) -> str:
    return yaml.dump(document, Dumper=_Dumper, sort_keys=False, width=1000, allow_unicode=True)
