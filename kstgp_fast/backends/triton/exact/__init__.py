"""The exact method evaluates every kernel value of every neuron."""
