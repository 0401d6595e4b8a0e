"""Tables in, findings out. Each check is a file, and `diagnosis` lists them."""

from zmoe_lab.checks.diagnosis import diagnose
from zmoe_lab.checks.finding import Finding
from zmoe_lab.checks.report import Report

__all__ = ["Finding", "Report", "diagnose"]
