"""What one writer holds the log to: the home's checkpoint, the server's, and what it has acknowledged since."""

from tallystick.crypto.checkpoint import Checkpoint
from tallystick.crypto.merkle import Frontier
from tallystick.home import Home
from tallystick.log import sharing
from tallystick.log.anchor import own_trust, read_anchor, write_anchor
from tallystick.log.database import Database
from tallystick.log.tree import Tree


class Anchors:
    """Its caller holds the home's lock."""

    def __init__(self, home: Home) -> None:
        self._home, self._origin = home, ""
        self._taken_up: tuple[Database, object] | None = None
        self.behind: Frontier | None = None
        """What has been acknowledged, until a checkpoint covers it."""

    def take_up(self, database: Database) -> None:
        """The keys of a log on a server, if they have changed."""
        if (stamp := (database, sharing.stamp(database))) != self._taken_up:
            sharing.take_up(self._home, database)
            self._taken_up = stamp

    def require_extended(self, database: Database, head: Frontier) -> list[Checkpoint]:
        """Returns the home's checkpoint, and the server's if there is one."""
        if is_shared := sharing.is_shared(database):
            self.take_up(database)
        trust, tree = own_trust(self._home), Tree(database, head.size)
        held = [read_anchor(self._home, trust), *([sharing.shared_checkpoint(database, trust)] if is_shared else [])]
        # A server that has failed over can lack what was acknowledged a moment ago.
        for root, size in {(each.root, each.size) for each in (*held, self.behind or held[0])}:
            tree.require_extends(head.root, root, size)
        self._origin = held[0].origin
        return held

    def advance(self, own: Checkpoint, head: Frontier, origin: str) -> Checkpoint:
        """The home's checkpoint, to a head that is durable and extends it."""
        if own.size < head.size:
            own = write_anchor(self._home, self._home.secrets, head, origin)
        self.behind, self._origin = None, own.origin
        return own

    def advance_without_the_log(self) -> None:
        """What was acknowledged last is just what a failover can lose, so the home must not forget it."""
        if self.behind:
            own = read_anchor(self._home, own_trust(self._home))
            if own.origin == self._origin and own.size < self.behind.size:
                write_anchor(self._home, self._home.secrets, self.behind, own.origin)
