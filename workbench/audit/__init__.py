"""What an ExecuTorch `.pte` file declares, read without a device and without running it."""

import sys
from types import ModuleType

from workbench.audit.api import audit, read_signature
from workbench.audit.declared import Signature, TensorSpec
from workbench.audit.hazards import Hazard
from workbench.audit.result import Audit

__all__ = ["Audit", "Hazard", "Signature", "TensorSpec", "audit", "read_signature"]


class _Callable(ModuleType):
    """Importing this package binds it to `wb.audit`, over the function of that name. So it answers the same call."""

    __call__ = staticmethod(audit)


sys.modules[__name__].__class__ = _Callable
