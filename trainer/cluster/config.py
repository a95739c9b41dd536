"""Settings."""

from longstride.data.schema import Section


class LaunchConfig(Section):
    pass
