"""The layers. Their public names are in the top-level package."""
