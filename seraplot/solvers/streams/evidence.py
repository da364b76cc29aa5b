"""What new rows say of the iterate and of its average. They are held-out data for both."""

import math
from dataclasses import dataclass

# Evidence fades over this share of the memory.
_WINDOW = 0.2
# The stream has moved on once the objective falls beyond the iterate by so many standard errors.
_SIGNIFICANT = 3.0


@dataclass
class Evidence:
    """Sums over rows of the objective along the line from the average (0) through the iterate (1)."""

    fall: float = 0.0  # minus its slope at the iterate
    variance: float = 0.0  # of `fall`
    curvature: float = 0.0

    def add(self, fall: float, variance: float, curvature: float, share: float) -> None:
        """Those of a batch that has this share of the memory."""
        kept = math.exp(-share / _WINDOW)
        self.fall, self.curvature = kept * self.fall + fall, kept * self.curvature + curvature
        self.variance = kept * kept * self.variance + variance

    @property
    def mix(self) -> float:
        """The best point on the line. In a steady stream it is near the average, unless the penalty rules."""
        return min(max(1 + self.fall / self.curvature, 0.0), 1.0) if self.curvature > 0 else 0.0

    def verdict(self, least_variance: float) -> float:
        """The share of the memory to keep. One under 1 uses the evidence up.

        Rows that lack a rare event understate the variance, which is at least this many curvatures.
        """
        error = _SIGNIFICANT * math.sqrt(max(self.variance, least_variance * self.curvature))
        if not self.fall > error > 0:
            return 1.0
        kept, self.fall, self.variance = 0.5 * (error / self.fall) ** 2, 0.0, 0.0
        return kept
