class CaseAudit:
    rows = None
