"""What this machine has, what is wrong with it, and the command that mends each problem."""

from cosodrt.doctor.findings import Finding, judge
from cosodrt.doctor.machine import Machine, examine

__all__ = ["Finding", "Machine", "examine", "judge"]
