"""`wb.audit_pte`."""

from workbench.formats.pte.audit import audit as audit_pte

__all__ = ["audit_pte"]
