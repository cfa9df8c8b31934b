"""Telling a critic's head from an actor's. A checkpoint says so only in the layers' names."""

import re
from typing import Literal

_BOTH = re.compile(r"actor_?critic|policy_?value")
_ACTOR = re.compile(r"actor|action(?!_?value)|policy|logit|(^|_)(pi|mu|mean)\d*($|_)")
_CRITIC = re.compile(r"value|critic|baseline|(^|_)vf?\d*($|_)")
_Q = re.compile(r"(^|_)qf?\d*($|_)")


def role_of(name: str, outputs: int) -> Literal["actor", "critic"] | None:
    """The role that a layer's name gives it. The innermost part of the name that has one decides."""
    for part in reversed(re.split(r"[./]", _BOTH.sub("", name.lower()))):
        if _Q.search(part):
            return "critic" if outputs == 1 else "actor"  # A Q-value for each action picks actions.
        if _CRITIC.search(part):
            return "critic"
        if _ACTOR.search(part):
            return "actor"
    return None


def is_value_head(name: str, outputs: int) -> bool:
    return role_of(name, outputs) == "critic"
