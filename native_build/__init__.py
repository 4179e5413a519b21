"""Builds the extension modules for setup.py. It needs neither torch's library nor its headers."""
