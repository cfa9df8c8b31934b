"""Telling a critic's head from an actor's. A checkpoint says so only in the layers' names."""

import re

_BOTH = re.compile(r"actor_?critic|policy_?value")
_ACTOR = re.compile(r"actor|action(?!_?value)|policy|logit|(^|_)(pi|mu|mean)\d*($|_)")
_CRITIC = re.compile(r"value|critic|baseline|(^|_)vf?\d*($|_)")
_Q = re.compile(r"(^|_)qf?\d*($|_)")


def is_value_head(name: str, outputs: int) -> bool:
    """Whether a layer gives a value. The innermost part of its name that has a role decides."""
    for part in reversed(re.split(r"[./]", _BOTH.sub("", name.lower()))):
        if _Q.search(part):
            return outputs == 1  # A Q-value for each action picks actions.
        if _CRITIC.search(part):
            return True
        if _ACTOR.search(part):
            return False
    return False
