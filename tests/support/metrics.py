"""Reading metrics as Prometheus would."""

from prometheus_client.parser import text_string_to_metric_families

from serve_app.core.status import Status
from serve_app.metrics.exposition import render


def scraped(pieces):
    families = text_string_to_metric_families(b"".join(pieces).decode())
    return [sample for family in families for sample in family.samples]


def own_sample(recorder, name, labels):
    """What one gateway has counted itself, or None."""
    members = (series for family in recorder.families.values() for series in family.members)
    totals = {series: {"own": recorder.read(series)} for series in members if name.startswith(series[0])}
    samples = scraped(render(recorder, totals, Status(models=[])))
    return next((each.value for each in samples if (each.name, each.labels) == (name, labels)), None)
