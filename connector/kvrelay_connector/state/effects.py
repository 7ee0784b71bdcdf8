"""The messages that leases and loads produce, kept until the caller sends them."""

from dataclasses import dataclass, field

from kvrelay.v1.connector_pb2 import Report
from kvrelay_connector.state.messages import Instruction


@dataclass(slots=True)
class Effects:
    """What is to be sent, in the order in which it came about."""

    reports: list[Report] = field(default_factory=list)
    """For the control plane."""
    instructions: list[Instruction] = field(default_factory=list)
    """For the workers, with the next step."""

    def take_reports(self) -> list[Report]:
        reports, self.reports = self.reports, []
        return reports

    def take_instructions(self) -> list[Instruction]:
        instructions, self.instructions = self.instructions, []
        return instructions
