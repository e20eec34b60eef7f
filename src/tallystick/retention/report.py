"""What `retain`, `erase` or `restore` did, or would do."""

from dataclasses import dataclass, field

from tallystick.contract.findings import Json
from tallystick.evidence.retention import Cut, Order

_LISTED = 1000


@dataclass
class Report:
    dry_run: bool = False
    runs: int = 0
    sampled: int = 0
    """Of those runs."""
    confidential: int = 0
    """Records that lost their confidential fields."""
    whole: int = 0
    openings: int = 0
    kept: list[tuple[str, str]] = field(default_factory=list)
    """What was to go and is still there, and why: the first thousand."""
    kept_count: int = 0
    unreached_issuers: list[str] = field(default_factory=list)
    """Issuers that may hold the person's openings in a store that was not searched. Each is also in `kept`."""
    lingering: list[str] = field(default_factory=list)
    """Files in which an open reader has kept erased bytes. Running the command again gets them out."""
    on_a_server: bool = False
    """PostgreSQL then still has the bytes, in free space and in its WAL."""
    clock_gap: str | None = None
    """Describes the possible clock jump because of which `retain` deferred some erasures."""

    @property
    def ok(self) -> bool:
        return not self.kept and not self.lingering

    def __bool__(self) -> bool:
        return self.ok

    def add(self, orders: list[tuple[Order, Cut]]) -> None:
        """Those of one run."""
        self.runs += bool(orders)
        self.sampled += any(order.reason == "sampling" for order, _ in orders)
        whole = {leaf for _, cut in orders for leaf in cut.whole}
        self.whole += len(whole)
        self.confidential += len({leaf for _, cut in orders for leaf in cut.confidential} - whole)

    def keep(self, what: str, why: str) -> None:
        self.kept += [(what, why)] * (self.kept_count < _LISTED)
        self.kept_count += 1

    def to_json(self) -> Json:
        counts = ("dry_run", "runs", "sampled", "confidential", "whole", "openings", "kept_count", "lingering")
        kept = [{"what": what, "why": why} for what, why in self.kept]
        details = {"kept": kept, "unreached_issuers": self.unreached_issuers}
        return {"ok": self.ok} | {name: getattr(self, name) for name in counts} | details
