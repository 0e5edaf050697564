"""The judge of a `gradcheck` that asked for full mode."""

from torch import Tensor

from gradaudit.check.judges.judge import Judge, mismatch


class FullModeJudge(Judge):
    """Fails what full mode fails, unless other steps show the derivative to be right."""

    accepts_kinks = True

    def rule(self, column: int, rows: Tensor, analytic: Tensor, numeric: Tensor) -> None:
        opinion = self._opinion_on(column, rows, analytic)
        failed = (~opinion.acquitted()).nonzero()[:, 0].tolist()
        if failed:
            i = failed[0]
            raise mismatch(self.problem, column, int(rows[i]), float(analytic[i]), float(numeric[i]), opinion.kink(i))

    def conclude(self) -> None:
        """Does nothing, since it leaves no entry in doubt."""
