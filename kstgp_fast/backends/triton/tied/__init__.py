"""The tied method multiplies each input's cardinal curves by the control values."""
