"""The kernels and sizes on which `estimate.py` compares `ce.sim.estimate` with an H100."""
