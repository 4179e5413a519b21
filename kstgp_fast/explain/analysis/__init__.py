"""The analyses of a trained network. They return numbers and text, and draw nothing."""
