"""Measures layers beside their peers, for ``kstgp-fast`` and for the suites in bench/."""
