"""Settings."""

from longstride.data.schema import Section


class ClusterConfig(Section):
    pass
