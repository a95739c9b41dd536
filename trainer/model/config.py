"""Settings."""

from longstride.data.schema import Section


class ModelConfig(Section):
    pass
