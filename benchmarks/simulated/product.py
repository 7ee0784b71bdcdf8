"""The parts of kvrelay that the simulation runs: today's, or the last release's if a process has
been started with that on its path."""

from kvrelay.v1 import PROTOCOL_VERSION
from kvrelay_controlplane.cluster import Cluster

IS_RELEASED = PROTOCOL_VERSION == 1

if IS_RELEASED:
    from kvrelay_controlplane.effects import Send
    from kvrelay_controlplane.policy import Policy
else:
    from kvrelay_controlplane.base.effects import Send
    from kvrelay_controlplane.base.policy import Policy

__all__ = ["IS_RELEASED", "PROTOCOL_VERSION", "Cluster", "Policy", "Send"]
