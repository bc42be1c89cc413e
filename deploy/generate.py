"""Writes the files that are derived from others. Run `python -m deploy.generate` at the root."""

import sys

from deploy import chart, dashboard, manifests, reference
from deploy.manifests import ROOT

_MADE = "# Made by `python -m deploy.generate` from {}. Edit that.\n"


def generated() -> dict[str, str]:
    """The right text of each derived file that needs no Helm, by its path from the root."""
    alerts = "deploy/monitoring/alerts.yaml"
    return {
        "deploy/helm/forebay/files/alerts.yaml": _MADE.format(alerts) + (ROOT / alerts).read_text("utf-8"),
        "deploy/helm/forebay/files/facts.yaml": _MADE.format("serve_app/") + chart.facts(),
        "deploy/helm/forebay/values.schema.json": chart.values_schema(),
        "deploy/monitoring/dashboard.json": dashboard.render(),
        "docs/configuration.md": reference.render(),
    }


def rendered() -> dict[str, str]:
    """The same for those that Helm renders."""
    head = _MADE.format("deploy/helm/forebay and configs/")
    return {name: head + text for name, text in manifests.rendered_files().items()}


def _write(files: dict[str, str]) -> None:
    for name, text in files.items():
        (ROOT / name).parent.mkdir(parents=True, exist_ok=True)
        (ROOT / name).write_text(text, encoding="utf-8")


if __name__ == "__main__":
    _write(generated())
    if manifests.HELM is None:
        sys.exit("The Kubernetes manifests were not rendered, since helm is not installed.")
    _write(rendered())
