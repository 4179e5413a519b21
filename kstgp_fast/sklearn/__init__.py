"""scikit-learn estimators around a KSTNetwork. docs/estimators.md is the manual."""

from .._core.extras import require

require(__name__, "sklearn")

from .estimators import KSTGPClassifier, KSTGPRegressor  # noqa: E402

__all__ = ["KSTGPClassifier", "KSTGPRegressor"]
