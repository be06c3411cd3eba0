"""The parts of BiasCorrection."""
