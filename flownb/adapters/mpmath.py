"""mpmath keeps one precision for the whole process, which its own functions raise for a while."""

from flownb.adapters.base import Adapter, SettingGroup


class Mpmath(Adapter):
    is_self_contained = takes_turns = True
    settings = {  # noqa: RUF012
        "mpmath": SettingGroup(
            "mpmath",
            lambda mpmath: {"prec": mpmath.mp.prec, "pretty": mpmath.mp.pretty},
            lambda mpmath, name, value: setattr(mpmath.mp, name, value),
        )
    }


ADAPTER = Mpmath()
