"""Copies what operators have decided from one store to another."""

from kvrelay_controlplane.shell.store.base import Saved, Store
from kvrelay_core.errors import SetupError


def copy(source: Store, target: Store) -> Saved:
    """Nothing is overwritten, so a copy that was cut short can be run again."""
    saved = source.read()
    if saved == Saved({}, {}):
        raise SetupError("the source holds nothing to copy: check its URL")
    session = target.campaign("`kvrelay store copy`")
    if isinstance(session, str):
        who = f" ({session})" if session else ""
        raise SetupError(f"a control plane{who} leads on the target: stop them all, then copy")
    try:
        there, policy = session.load(), saved.whole_policy
        clashes = [name for name, d in there.decisions.items() if saved.decisions.get(name) != d]
        clashes += [entry[0] for entry in there.whole_policy.items() if entry not in policy.items()]
        clashes += [it.name for it in there.adapters if it not in saved.adapters]
        if clashes:
            names = ", ".join(map(repr, sorted(clashes)[:5]))
            raise SetupError(f"the target already has other values ({names}), and was not changed")
        session.save_policy(policy)
        session.save_adapters(saved.adapters)
        for name in saved.decisions.keys() - there.decisions.keys():
            session.renew()
            session.save_decision(name, saved.decisions[name])
    finally:
        session.resign()
    return saved
