"""LoRA on vLLM. Forebay loads and unloads every adapter itself: one that fails in a step ends the engine."""

from itertools import count
from pathlib import Path
from typing import Any

from serve_app.core.errors import AdapterRefused
from serve_app.core.request import Work
from serve_app.models.adapter_checks import updates_of
from serve_app.models.adapter_files import WEIGHTS, read_adapter


class VllmAdapters:
    def __init__(self) -> None:
        self._requests: dict[str, Any] = {}  # by digest
        self._numbers = count(1)

    def request_for(self, work: Work) -> Any:
        return None if work.adapter is None else self._requests[work.adapter.digest]

    async def load(self, llm: Any, digest: str, folder: Path) -> None:
        from vllm.lora.request import LoRARequest

        # vLLM's prefix cache goes by the name, and so never mixes two versions.
        request = LoRARequest(digest, next(self._numbers), str(folder))
        found = updates_of(read_adapter(folder)).values()
        updates = {update.a: (update.inputs, update.outputs) for update in found}
        frozen = {update.a: update.frozen for update in found if update.frozen}
        try:
            # vLLM itself passes over weights that fit no layer, and pads those that are too small.
            misfits = await llm.collective_rpc("adapter_misfits", args=(updates,))
            if not (problem := _first_misfit(misfits)) and frozen:
                arguments = str(folder / WEIGHTS), frozen
                by_rank = await llm.collective_rpc("adapter_changes_embedding", args=arguments)
                problem = next(filter(None, by_rank), None)
            if not problem:
                await llm.add_lora(request)
        except Exception as error:
            await llm.remove_lora(request.lora_int_id)
            problem = f"vLLM cannot load it: {' '.join(str(error).split())[:500]}"
        if problem:
            raise AdapterRefused(problem)
        self._requests[digest] = request

    async def reload(self, llm: Any) -> None:
        """After the model's weights were dropped, which took the adapters' with them."""
        for request in list(self._requests.values()):
            await llm.remove_lora(request.lora_int_id)
            await llm.add_lora(request)

    async def unload(self, llm: Any, digest: str) -> None:
        await llm.remove_lora(self._requests.pop(digest).lora_int_id)


def _first_misfit(by_rank: list[dict[str, str]]) -> str | None:
    """A pipeline's stages each have some of the layers, so a weight must fit on one of them."""
    everywhere = [name for name in by_rank[0] if all(name in misfits for misfits in by_rank)]
    return by_rank[0][everywhere[0]] if everywhere else None
