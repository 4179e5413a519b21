"""A tied layer's launches: its features, and what comes before and after torch's products."""
