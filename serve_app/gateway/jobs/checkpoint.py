"""What a generation was given, kept so that a later run continues the very same one."""

import dataclasses
from typing import Self

from msgspec import Struct

from serve_app.config.model import ModelSettings
from serve_app.core.errors import GenerationFailed
from serve_app.gateway.frontend.generation import Generation
from serve_app.gateway.frontend.service import Service
from serve_app.gateway.frontend.task import Task


class Checkpoint(Struct, frozen=True, omit_defaults=True):
    """A chat template can change between two runs, or write the date. Token ids cannot."""

    fingerprint: str  # of the model and adapter whose ids these are
    prompt_ids: list[list[int]]
    image_digests: list[str] = []

    @classmethod
    def of(cls, generation: Generation) -> Self:
        digests = [image.digest for image in generation.prompts[0].images]
        return cls(
            generation.served.settings.fingerprint + _adapter_digest(generation),
            generation.prompt_ids,
            digests,
        )

    def applied(self, task: Task, service: Service) -> Task:
        if not self.fingerprint.startswith(_fingerprints(service.model(task.model))):
            raise GenerationFailed("The model changed while this job was under way. Retry the job.")
        return dataclasses.replace(task, prompt_ids=self.prompt_ids, image_digests=self.image_digests)

    def check(self, generation: Generation) -> None:
        """Only a prepared generation knows which version of its adapter it has."""
        digest = _adapter_digest(generation)
        if all(model + digest != self.fingerprint for model in _fingerprints(generation.served.settings)):
            raise GenerationFailed(
                f"The adapter '{generation.model}' was replaced while this job was under way. Retry the job."
            )


def _fingerprints(model: ModelSettings) -> tuple[str, ...]:
    """Older checkpoints leave out what a folder held. One from format 1 names a branch, not its commit."""
    return model.fingerprint, model.at_version({}, {}).fingerprint, model.as_configured.fingerprint


def _adapter_digest(generation: Generation) -> str:
    return generation.adapter.digest if generation.adapter else ""
