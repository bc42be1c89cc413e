"""Charging stored work. A later attempt may do part of it over, so a key pays only for what is stored."""

from collections.abc import Callable

from serve_app.gateway.accounts.counts import Counts
from serve_app.gateway.accounts.ledger import Ledger
from serve_app.gateway.accounts.tab import Tab
from serve_app.gateway.jobs.job import Job


class Charges:
    """One attempt's. A job's record says how much of it has been charged, and a batch has a tab a line."""

    def __init__(self, ledger: Ledger, job: Job) -> None:
        self._ledger = ledger
        self.tab = Tab(ledger, job.key_name, live=False, charged=Counts(*job.charged[: len(Counts._fields)]))
        self._lines: set[Tab] = set()
        self._answered: list[tuple[Tab, bool]] = []

    def open_line(self) -> Tab:
        self._lines.add(tab := Tab(self._ledger, self.tab.key_name, live=False, batch=True))
        return tab

    def answer_line(self, tab: Tab, *, failed: bool) -> None:
        """Call it as the line's result is appended."""
        self._answered.append((tab, failed))

    def take(self) -> tuple[Counts, Callable[[], None]]:
        """For a write of events: what the job has used, and what to call once they are stored."""
        used, answered, self._answered = self.tab.used(), self._answered, []

        def charge() -> None:
            self.tab.charge(used)
            for tab, failed in answered:
                self._lines.remove(tab)
                tab.close(failed=failed, delivered=not failed)

        return used, charge

    def close(self, *, failed: bool) -> None:
        self.tab.close(failed=failed, delivered=False)
        while self._lines:
            self._lines.pop().close(delivered=False)
