"""The data pipeline's public names. They keep working in every later release."""

from longstride.data.batch import Batch
from longstride.data.catalog import open_catalog
from longstride.data.config import DataConfig
from longstride.data.errors import LongstrideError
from longstride.data.manifest import write_corpus
from longstride.data.pipeline import Loader
from longstride.data.recipe import build_recipe

__all__ = ["Batch", "DataConfig", "Loader", "LongstrideError", "build_recipe", "open_catalog", "write_corpus"]
