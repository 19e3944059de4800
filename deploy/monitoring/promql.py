"""Builds queries that count a request once, though a front and a node both report it.

The scrape labels a cluster's targets `role="front"` or `role="node"`. A gateway that serves alone has no
such label, and so belongs to both views.
"""

from dataclasses import dataclass, replace

from gateway.core.errors import Code
from gateway.telemetry.metrics import PREFIX

ENTRY = 'role!="node"'  # where clients' requests arrive
SERVING = 'role!="front"'  # where backends run

_OUR_FAULT = "|".join(code for code in Code if code.status >= 500 and code is not Code.UNSUPPORTED_BY_BACKEND)
FAILED = f'code=~"{_OUR_FAULT}"'
REFUSED = f'code!~"ok|client_closed|{_OUR_FAULT}"'


@dataclass(frozen=True)
class View:
    """The series that have these matchers, with rates taken over `window`."""

    matchers: tuple[str, ...]
    window: str

    def where(self, *matchers: str) -> "View":
        return replace(self, matchers=(*self.matchers, *matchers))

    def series(self, name: str) -> str:
        return f"{PREFIX}_{name}{{{','.join(self.matchers)}}}"

    def total(self, name: str, by: str = "") -> str:
        return _sum(self.series(name), by)

    def rate(self, name: str, by: str = "") -> str:
        return _sum(f"rate({self.series(name)}[{self.window}])", by)

    def increase(self, name: str, by: str = "") -> str:
        return _sum(f"increase({self.series(name)}[{self.window}])", by)

    def quantile(self, share: float, name: str, by: str = "") -> str:
        groups = f"le, {by}" if by else "le"
        return f"histogram_quantile({share}, {self.rate(f'{name}_bucket', groups)})"


def _sum(query: str, by: str) -> str:
    return f"sum by ({by}) ({query})" if by else f"sum({query})"
