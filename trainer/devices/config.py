"""Settings."""

from longstride.data.schema import Section


class MeshConfig(Section):
    pass


class XlaConfig(Section):
    pass
