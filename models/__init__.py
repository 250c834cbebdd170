"""The model library: one short file a model, written against the public interface only."""

from typing import Any

Named = dict[str, Any]  # parameters, a state or a row's inputs
