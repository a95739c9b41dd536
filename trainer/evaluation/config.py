"""Settings."""

from longstride.data.schema import Section


class EvalConfig(Section):
    pass
