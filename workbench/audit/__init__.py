"""What an ExecuTorch `.pte` file declares, read without a device and without running it."""

from workbench.audit.api import audit, read_signature
from workbench.audit.declared import Signature, TensorSpec
from workbench.audit.hazards import Hazard
from workbench.audit.result import Audit

__all__ = ["Audit", "Hazard", "Signature", "TensorSpec", "audit", "read_signature"]
