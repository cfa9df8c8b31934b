from rnncheck.verdict.snippets import RUNTIME_SETTINGS  # noqa: F401
