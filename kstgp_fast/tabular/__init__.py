"""The estimators for tables. Their public path is kstgp_fast.sklearn."""
