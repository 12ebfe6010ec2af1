"""The parts of a layer that pass information between tokens."""
