"""Settings."""

from longstride.data.schema import Section


class DataConfig(Section):
    pass
