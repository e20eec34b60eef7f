"""The rows of the table of SLIs. An objective stands only beside the figure that it was judged on."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tallystick.contract.findings import Json
from tallystick.contract.objectives import COST, SLIS
from tallystick.evidence.objectives import Counts, ratio


class Level(NamedTuple):
    sli: str
    ratio: Json
    objective: Json | None
    workflow: str | None = None
    """For a row under the SLI's own, which is of one workflow's runs alone."""

    @property
    def figure(self) -> str:
        """The runs that best explain its value: those that count against it, if any do."""
        is_a_share_of_good = SLIS[self.sli].bad != SLIS[self.sli].numerator
        bad = self.ratio["denominator"] - self.ratio["numerator"] if is_a_share_of_good else self.ratio["numerator"]
        return f"{self.sli}.{'numerator' if self.sli == COST else 'bad' if bad else 'denominator'}"

    @property
    def target(self) -> float | None:
        return self.objective.get("min", self.objective.get("max")) if self.objective else None


def levels(counts: Counts, objectives: Sequence[Json]) -> Iterator[Level]:
    """A workflow's objective shares the SLI's row if it is the only one, and that row is of the very same runs."""
    for sli in SLIS:
        overall, held = ratio(sli, counts), [each for each in objectives if each["sli"] == sli]
        own = next((each for each in held if each["workflow"] is None), None)
        if len(held) == 1 and overall.items() <= held[0].items():
            own = held[0]
        yield Level(sli, overall, own)
        yield from (Level(sli, each, each, each["workflow"]) for each in held if each is not own)
