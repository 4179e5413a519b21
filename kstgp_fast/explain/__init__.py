"""What each neuron of a KSTNetwork does. docs/explain.md is the manual."""
