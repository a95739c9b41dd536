"""Settings."""

from longstride.data.schema import Section


class OptimizerConfig(Section):
    pass
