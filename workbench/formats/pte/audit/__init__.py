"""What an ExecuTorch `.pte` file declares, read without a device and without running it."""

from workbench.formats.pte.audit.api import audit, read_signature
from workbench.formats.pte.audit.declared import Signature, TensorSpec
from workbench.formats.pte.audit.hazards import Hazard
from workbench.formats.pte.audit.result import Audit

__all__ = ["Audit", "Hazard", "Signature", "TensorSpec", "audit", "read_signature"]
