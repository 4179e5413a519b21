"""The work that torch's FlopCounterMode is told of: that of the formulas, whatever the method.

The solve is left out, since it does not grow with the rows.
"""

import math

from .operator import Plan

# A kernel value takes a difference, a square, a scale, a sum and a power. A line takes a
# difference, a product and two sums.
_KERNEL_VALUE, _LINE = 5, 4


def forward_flops(plan: Plan, outputs: int, inputs: int, points: int) -> int:
    results, inputs = math.prod(plan.result_shape), inputs // (plan.spec.members or 1)
    if plan.spec.layout != "tied":
        return results * inputs * (_LINE + (_KERNEL_VALUE + 2) * points)
    groups = plan.spec.patches.groups if plan.spec.patches else 1
    values_of_x = results // max(outputs, 1) * groups * inputs
    return (values_of_x * (_KERNEL_VALUE + _LINE + 2 * points) + 2 * results * inputs) * points
