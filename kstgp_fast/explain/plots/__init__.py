"""The figures of the analyses. These modules import matplotlib, so they load on first use."""
