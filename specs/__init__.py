"""Gradspec's language. Only its errors are public: a parsed spec and its graphs are free to change."""

from specs.assembly import lower as lower
from specs.diagnostics import Diagnostic, SpecError
from specs.inputs import InputFacts as InputFacts
from specs.loading import load as load
from specs.loading import loads as loads
from specs.model import Model as Model
from specs.spec import Spec as Spec

__all__ = ["Diagnostic", "SpecError"]
