"""A real control plane and the real operator, with simulated pods and coordinators.

It has no kubelet, KubeRay or Ray, so it starts in seconds, holds thousands of groups, and can lose
its API server without harm to anything else. It needs a network namespace to itself:

    python -m hack.simulation pytest tests/operations
"""

from hack.simulation.simulation import Simulation, running_simulation

__all__ = ["Simulation", "running_simulation"]
