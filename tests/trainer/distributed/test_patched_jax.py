"""The compilation cache patches private functions of JAX. These tests fail when a new JAX has changed one of them.

Then read the new function against `compilation_cache.py` and `checked_cache.py`, mend those, and add its hash here.
"""

import ast
import hashlib
import importlib
import inspect

import jax
import pytest

# For each function, the hashes of its source in the versions of JAX that constraints.txt pins.
REVIEWED = {
    "compiler.compile_or_get_cached": {"7ec0aad6", "1276d6ed"},
    "compiler._cache_read": {"f4eca283", "709f7db0"},
    "compiler._cache_write": {"60ba8934", "e8abe859"},
    "compilation_cache._get_cache": {"6020e093"},
    "compilation_cache.get_executable_and_time": {"8729ac33", "c78418cc"},
    "compilation_cache.put_executable_and_time": {"e7c1f7f1", "1251c5db"},
    "lru_cache.LRUCache": {"d296e97f", "e70da8f6"},
}


@pytest.mark.parametrize("path", REVIEWED)
def test_jax_has_not_changed_a_function_that_the_patches_rely_on(path):
    module, name = path.split(".")
    source = inspect.getsource(importlib.import_module(f"jax._src.{module}"))  # The attribute may be patched by now.
    [definition] = [node for node in ast.parse(source).body if getattr(node, "name", None) == name]
    found = hashlib.sha256(ast.get_source_segment(source, definition).encode()).hexdigest()[:8]
    assert found in REVIEWED[path], f"JAX {jax.__version__} has changed {path}. Its hash is now {found}."
