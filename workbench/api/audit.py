"""`wb.audit_pte`. It cannot be `wb.audit`: importing the package of that name would rebind it."""

from workbench.audit import audit as audit_pte

__all__ = ["audit_pte"]
