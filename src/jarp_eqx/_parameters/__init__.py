"""The free values of a model, unconstrained, for any optimiser or sampler."""
