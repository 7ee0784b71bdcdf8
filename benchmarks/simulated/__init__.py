"""Fleets of simulated engines, which run in simulated time under the real control plane."""
