"""`python -m load`: the load generator's command line."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from load.client import Client
from load.generator import Workload, generate
from load.prompts import Form
from load.report import Slo
from load.running import make_folder, run, write_json

_TINY = 0.001


def main(
    url: Annotated[str, Argument(help="The server, with or without /v1.")] = "http://127.0.0.1:8000",
    model: Annotated[str | None, Option(help="By default, the first that the server lists.")] = None,
    clients: Annotated[int | None, Option(min=1, help="Closed loop: open requests. By default, 16.")] = None,
    rate: Annotated[float | None, Option(min=_TINY, help="Poisson arrivals, in requests a second.")] = None,
    trace: Annotated[Path | None, Option(help="CSV: TIMESTAMP,ContextTokens,GeneratedTokens.")] = None,
    sessions: Annotated[Path | None, Option(help="JSON lines of agents' sessions, to replay.")] = None,
    scale: Annotated[float | None, Option(min=_TINY, help="Multiply the sessions' sizes by this.")] = None,
    speed: Annotated[float | None, Option(min=_TINY, help="Replay this much faster.")] = None,
    duration: Annotated[float | None, Option(min=_TINY, help="Seconds to send. By default, 30.")] = None,
    requests: Annotated[int | None, Option(min=1, help="Stop sending after this many.")] = None,
    prompt_tokens: Annotated[int | None, Option(min=1, help="By default, 128.")] = None,
    max_tokens: Annotated[int | None, Option(min=1, help="By default, 128.")] = None,
    context_tokens: Annotated[int | None, Option(min=2, help="Cut requests to fit this context.")] = None,
    form: Annotated[
        Form | None, Option(help="By default ids, of exact size; text is a word a token.")
    ] = None,
    ignore_eos: Annotated[bool, Option(help="Ask for replies that run to their full length.")] = True,
    slo_first_token: Annotated[float, Option(min=_TINY, help="The SLO's first token, in seconds.")] = 3,
    slo_token: Annotated[float, Option(min=_TINY, help="The SLO's mean seconds between tokens.")] = 0.2,
    timeout: Annotated[float, Option(min=_TINY, help="Give up after these seconds with no token.")] = 600,
    api_key: Annotated[str | None, Option(envvar="FOREBAY_API_KEY", help="Sent as a bearer token.")] = None,
    seed: Annotated[int | None, Option(help="Repeat prompts and arrivals; a cache may hold them.")] = None,
    server_pid: Annotated[int | None, Option(min=1, help="Count the CPU of this process tree.")] = None,
    out: Annotated[Path, Option(help="The folder for load.json and load.png.")] = Path("reports"),
    plots: Annotated[bool, Option(help="Draw load.png.")] = True,
) -> None:
    """Send streamed requests to an OpenAI-style server, and report what it did. Ctrl-C reports early."""
    if sum(choice is not None for choice in (clients, rate, trace)) > 1:
        raise typer.BadParameter("Give only one of --clients, --rate and --trace.")
    if trace and (prompt_tokens or max_tokens):
        raise typer.BadParameter("A trace has its own sizes. To cut them, use --context-tokens.")
    if sessions and (rate or trace or prompt_tokens or max_tokens or form not in (None, Form.CHAT)):
        raise typer.BadParameter(
            "Sessions are chats with their own sizes and times. Use --scale and --speed."
        )
    if speed and not (trace or sessions):
        raise typer.BadParameter("--speed needs --trace or --sessions.")
    if scale and not sessions:
        raise typer.BadParameter("--scale needs --sessions.")
    workload = Workload(
        model=model,
        clients=clients or 16,
        rate_per_s=rate,
        trace=trace,
        sessions=sessions,
        scale=scale or 1,
        speed=speed or 1,
        duration_s=duration or (None if requests or trace or sessions else 30),
        requests=requests,
        prompt_tokens=prompt_tokens or 128,
        max_tokens=max_tokens or 128,
        context_tokens=context_tokens,
        form=form or (Form.CHAT if sessions else Form.IDS),
        ignore_eos=ignore_eos,
        seed=seed,
    )

    async def measure() -> dict[str, Any]:
        make_folder(out)
        with Client(url, api_key=api_key, keep_text=False, patience_s=timeout) as client:
            return await generate(client, workload, Slo(slo_first_token, slo_token), server_pid)

    report = run(measure())
    files = {"trace": trace and str(trace), "sessions": sessions and str(sessions)}
    write_json(out / "load.json", {"workload": asdict(workload) | files, **report})
    _print(report, turns=bool(sessions))
    if plots:
        from load.plots import plot  # matplotlib takes a second to import

        plot(report, f"{report['model']}: {report['requests']:,} requests", out / "load.png")
    typer.echo(f"Wrote {out / 'load.json'}" + (f" and {out / 'load.png'}" if plots else ""))
    if "ok" not in report["outcomes"]:
        raise typer.Exit(1)


def _print(report: dict[str, Any], *, turns: bool) -> None:
    outcomes = ", ".join(f"{count:,} {outcome}" for outcome, count in report["outcomes"].items())
    lines = [
        ("requests", f"{outcomes} in {report['duration_s']:.1f} s"),
        ("tokens/s", f"{report['tokens_per_second']:,.0f}"),
    ]
    if turns:
        share, tokens = report["computed_share"], f"{report['prompt_tokens']:,} tokens"
        computed = (
            "unknown: the server reports no cached_tokens" if share is None else f"{share:.1%} of {tokens}"
        )
        lines += [("turns/s", f"{report['requests_per_second']:,.2f}"), ("input computed", computed)]
    if (cpu_ms := report["server_cpu_ms_per_request"]) is not None:
        lines.append(("server's CPU", f"{cpu_ms:,.1f} ms a {'turn' if turns else 'request'}"))
    elif turns:
        lines.append(("server's CPU", "unknown: give the --server-pid of a running server on this machine"))
    for label, key in (("first token, ms", "first_token_ms"), ("inter-token, ms", "inter_token_ms")):
        if report[key]:
            lines.append((label, "  ".join(f"{name} {value:,.1f}" for name, value in report[key].items())))
    if report["within_slo"] is not None:
        lines.append(("within the SLO", f"{report['within_slo']:.1%}"))
    if report["replica_seconds"] is not None:
        lines.append(("replica-seconds", f"{report['replica_seconds']:,.0f}"))
    if (report["most_late_s"] or 0) > 0.25:
        lines.append(("warning", f"this generator fell {report['most_late_s']:.1f} s behind its schedule"))
    lines += [(f"error, {count} times", error) for error, count in report["commonest_errors"].items()]
    for label, text in lines:
        typer.echo(f"{label:<18}{text}")


app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
app.command()(main)

if __name__ == "__main__":
    app(prog_name="python -m load")
