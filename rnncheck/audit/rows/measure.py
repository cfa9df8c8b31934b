from rnncheck.audit.rollout import failure  # noqa: F401
