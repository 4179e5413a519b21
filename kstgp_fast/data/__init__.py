"""Reads tables, and maps their columns to a network's inputs. It needs no estimator."""
