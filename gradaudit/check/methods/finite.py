"""Values that are not finite. In inputs or outputs they leave nothing to check; in a derivative, NaN is wrong."""

import torch
from torch import Tensor

from gradaudit.check.causes.explain import attempt
from gradaudit.check.causes.nans import maker_of_nan
from gradaudit.check.derivatives.analytic import Analytic
from gradaudit.check.derivatives.context import Response
from gradaudit.check.differences.layout import halve, only
from gradaudit.check.differences.problem import Problem
from gradaudit.check.errors import Witness, with_causes


def first(marks: Tensor) -> int:
    return int(marks.byte().argmax())


def require_finite(problem: Problem) -> None:
    for layout, values in ((problem.columns, problem.position), (problem.rows, problem.value)):
        if (broken := ~values.isfinite()).any():
            index = first(broken)
            raise problem.options.inconclusive(
                f"No derivative exists where {layout.place(index)} is {values[index].item()}. Check at another point."
            )


def refuse_nan(analytic: Analytic, trial: Response) -> None:
    """Raises for a NaN, at a kink too: any finite value would do there, but this one spreads through training."""
    if not (broken := trial.result.isnan()).any():
        return
    problem, index = analytic.problem, first(broken)
    what = "gradient" if analytic.is_reverse else "tangent"
    if analytic.is_reverse:
        column = index
    else:
        column = halve(
            problem.columns.indices(),
            lambda some: analytic.apply(only(trial.weights, some), problem.columns.whole)[index].abs(),
        )
    step = min(problem.options.eps, problem.room(problem.columns.element(column)))
    slopes = problem.measure(problem.columns.unit(column), step, range(column, column + 1)).slope
    row = int(slopes.abs().nan_to_num(torch.inf).argmax()) if analytic.is_reverse else index
    witness = Witness(problem.columns.place(column), problem.rows.place(row), torch.nan, slopes[row].item())
    error = problem.options.mismatch(
        f"The {what} of {analytic.target.place(index)} is nan, though every output is finite.\n"
        f"  input:      {witness.input}, which is {problem.position[column].item():.9g}",
        witness,
    )
    if analytic.is_reverse:
        with_causes(error, *attempt(lambda: maker_of_nan(problem, trial.weights, problem.columns.owner(column))) or ())
    raise error
