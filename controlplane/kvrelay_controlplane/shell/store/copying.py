"""Moves what operators have decided from one store to another."""

from kvrelay_controlplane.shell.store.base import Saved, Store
from kvrelay_core.errors import SetupError


def copy(source: Store, target: Store) -> Saved:
    """Nothing is overwritten, so a copy that was cut short can be run again."""
    saved = source.read()
    if saved == Saved({}, {}):
        raise SetupError("the source holds nothing to copy: check its URL")
    tenure = target.campaign("`kvrelay store copy`")
    if isinstance(tenure, str):
        who = f" ({tenure})" if tenure else ""
        raise SetupError(f"a control plane{who} leads on the target: stop them all, then copy")
    try:
        there = tenure.load()
        clashes = [name for name, d in there.decisions.items() if saved.decisions.get(name) != d]
        clashes += [name for name, value in there.policy.items() if saved.policy.get(name) != value]
        if clashes:
            names = ", ".join(map(repr, sorted(clashes)[:5]))
            raise SetupError(f"the target already has other values ({names}), and was not changed")
        tenure.save_policy(saved.policy)
        for name in saved.decisions.keys() - there.decisions.keys():
            tenure.renew()
            tenure.save_decision(name, saved.decisions[name])
    finally:
        tenure.resign()
    return saved
