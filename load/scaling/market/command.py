"""What `python -m load.scaling` does with `--spot` or `--gpu-type`."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import typer

from load.running import make_folder, write_json
from load.scaling.comparison import Setting
from load.scaling.market.cloud import Change, Offer, read_machines
from load.scaling.market.simulation import Bill, Market
from load.scaling.replica import Hardware
from load.scaling.report import columns
from load.trace import Arrival, TraceError

_MOST_DAYS = 14
_ANY = "GPU"
_WHOLE, _FRACTIONS = ("slots", "kv_tokens", "most"), ("price", "step_ms", "prefill_ms_per_token", "startup_s")


@dataclass(frozen=True)
class Terms:
    gpu_types: Sequence[str]  # as the option gives them
    spot: Sequence[str]  # the same
    price: float
    spot_price: float
    notice_s: float


def rehearse(
    traces: Sequence[tuple[str, list[Arrival]]],
    setting: Setting,
    terms: Terms,
    decisions: bool,
    out: Path,
    plots: bool,
) -> None:
    offers = _offers(terms, setting.hardware)
    span_s = max((offer.changes[-1].at_s for offer in offers if offer.changes), default=0)
    if span_s > _MOST_DAYS * 86400:
        raise TraceError(
            f"The machines' trace spans {span_s / 86400:,.0f} days, and the limit is {_MOST_DAYS}."
        )
    # What the same autoscaler pays with no spot machines, and no lack of the preferred type.
    plain = [replace(next(offer for offer in offers if not offer.spot), changes=None)]
    make_folder(out)
    runs, bills = [], []
    rows = [["trace", "fleet", "bill", "of on-demand", "misses", "machines lost", "mean machines"]]
    for name, once in traces:
        trace = _repeated(once, span_s)
        bill = Market(offers, setting.bounds, terms.notice_s).play(trace)
        base = (
            bill
            if offers == plain
            else Market(plain, replace(setting.bounds, min_on_demand=0), 0).play(trace)
        )
        figures = [_figures(each, base, setting.slo_s) for each in (bill, base)]
        runs.append({"trace": name, "requests": len(trace), "forebay": figures[0], "on_demand": figures[1]})
        bills.append((name, bill))
        for fleet, each in zip(("Forebay", plain[0].name), figures, strict=True):
            hours, share = max(trace[-1].at_s, 1) / 3600, each["share_of_on_demand"]
            mean = ", ".join(f"{used / hours:.1f} {offer}" for offer, used in each["machine_hours"].items())
            row = [name, fleet, f"{each['bill']:,.2f}", "-" if share is None else f"{share:.3f}"]
            rows.append([*row, f"{each['miss_share']:.2%}", str(each["lost_machines"]), mean])
        for at_s, what, why in bill.decisions if decisions else ():
            typer.echo(f"{name} {at_s:7.1f} s  {what}: {why}")
    typer.echo(
        f"{columns(rows)}\nA miss is a first token after {setting.slo_s:g} s. Prices are for an hour: ",
        nl=False,
    )
    typer.echo(", ".join(f"{offer.name} {offer.price:g}" for offer in offers) + ".")
    write_json(out / "scaling.json", {**asdict(setting), "market": asdict(terms), "runs": runs})
    if plots:
        _plot(bills, out / "scaling.png")
    typer.echo(f"Wrote {out / 'scaling.json'}" + (f" and {out / 'scaling.png'}" if plots else ""))


def _offers(terms: Terms, hardware: Hardware) -> list[Offer]:
    """In the server's order: spot first."""
    steady = [_gpu_type(option, terms.price, hardware) for option in terms.gpu_types or [_ANY]]
    names, traces = [offer.gpu for offer in steady], {}
    if len(set(names)) < len(names):
        raise TraceError("--gpu-type names a type twice.")
    for option in terms.spot:
        gpu, _, path = (
            option.partition("=") if "=" in option and not Path(option).exists() else (names[0], "", option)
        )
        if gpu not in names or gpu in traces:
            raise TraceError(
                f"--spot takes one FILE or TYPE=FILE for each of {', '.join(names)}, not '{option}'."
            )
        traces[gpu] = read_machines(Path(path))
    cheap = (replace(it, spot=True, price=it.price * terms.spot_price) for it in steady if it.gpu in traces)
    return [*(replace(offer, changes=traces[offer.gpu]) for offer in cheap), *steady]


def _gpu_type(option: str, price: float, hardware: Hardware) -> Offer:
    name, _, settings = option.partition(":")
    given: dict[str, Any] = {}
    for setting in settings.split(",") if settings else ():
        key, _, text = (each.strip() for each in setting.partition("="))
        key = key.replace("-", "_")
        try:
            given[key] = value = (int if key in _WHOLE else float)(text)
        except ValueError:
            value = math.nan
        if (
            key not in _WHOLE + _FRACTIONS
            or not (key in _WHOLE[:2]) <= value < 10**10
            or given.get("most", 0) > 10**4
        ):
            keys = ", ".join(_WHOLE + _FRACTIONS)
            raise TraceError(
                f"--gpu-type {name}: '{setting}' is not KEY=NUMBER, in range, with a key of {keys}."
            )
    if not name or "=" in name:
        raise TraceError(f"--gpu-type takes NAME or NAME:KEY=NUMBER,..., and not '{option}'.")
    price, most = given.pop("price", price), given.pop("most", None)
    changes = None if most is None else tuple(Change(0, True, str(number)) for number in range(most))
    return Offer(name, False, price, replace(hardware, **given), changes)


def _repeated(trace: list[Arrival], span_s: float) -> list[Arrival]:
    """For as long as the machines' trace lasts."""
    if span_s <= trace[-1].at_s:
        return trace
    period_s = max(trace[-1].at_s * (1 + 1 / len(trace)), 1)
    starts_s = (number * period_s for number in range(math.ceil(span_s / period_s)))
    return [it._replace(at_s=s + it.at_s) for s in starts_s for it in trace if s + it.at_s <= span_s]


def _figures(bill: Bill, base: Bill, slo_s: float) -> dict[str, Any]:
    return {
        "bill": bill.money,
        "share_of_on_demand": bill.money / base.money if base.money else None,
        "miss_share": sum(wait_s > slo_s for wait_s in bill.first_token_s) / len(bill.first_token_s),
        "lost_machines": bill.lost_machines,
        "machine_hours": {offer.name: bill.machine_s[offer.name] / 3600 for offer in bill.offers},
    }


def _plot(bills: Sequence[tuple[str, Bill]], path: Path) -> None:
    from matplotlib.figure import Figure  # it takes a second to import

    figure = Figure(figsize=(10, 3 * len(bills)), layout="constrained")
    for axes, (name, bill) in zip(figure.subplots(len(bills), squeeze=False)[:, 0], bills, strict=True):
        names, timeline = [offer.name for offer in bill.offers], bill.timeline or [(0, {})]
        counts = [[machines.get(each, 0) for _, machines in timeline] for each in names]
        axes.stackplot([at_s / 3600 for at_s, _ in timeline], counts, labels=names, step="post")
        axes.set(title=name, xlabel="hours", ylabel="machines")
        axes.legend(loc="upper right")
    figure.savefig(path)
