"""Finds short formulas for data and for curves. It imports SciPy, so it loads on first use.

`search` is the outline. Its starts come from `direct` and from `networks`, whose curves `naming`
matches with `forms`, and `growth` extends them. Every candidate is a `tree`, whose constants go
through `refit` and `rounding`. `noise` weighs the rows, `selection` ranks the best, `verdict` says
if it is found, and `exactness` if it is exact. `outcome` runs all of that, and returns SymPy
expressions.

These words have one meaning throughout:

    error    the root mean square of the weighted residuals, which makes it a relative error
    floor    the error that rounding leaves in y, under which all errors count as equal
    length   a formula's size in symbols, where a simple constant costs less than a decimal
    score    the description length, which adds the log of the error to the length. Lower is better
    active   the columns that the search still thinks useful
    unit     a network with one hidden unit: a curve of a sum of curves, one for each column
    pull     the slope of the residuals by the value of one part of a formula
    span     the directions in which a formula's constants can already move its residuals
"""
