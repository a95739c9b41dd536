"""Settings."""

from longstride.data.schema import Section


class DivergenceConfig(Section):
    pass
