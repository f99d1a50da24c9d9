"""Brings a model into the form that the patterns expect. The user's model is left as it is."""

from __future__ import annotations

import openvino as ov

from ov_mlir_ext.patterns.spec import Pattern
from ov_mlir_ext.rewrite.angles import with_whole_angles
from ov_mlir_ext.rewrite.branches import without_settled_branches
from ov_mlir_ext.rewrite.doubles import without_inner_doubles
from ov_mlir_ext.rewrite.softmaxes import with_whole_softmaxes


def canonical(model: ov.Model, patterns: list[Pattern]) -> ov.Model:
    for rewrite in (without_settled_branches, without_inner_doubles, with_whole_softmaxes, with_whole_angles):
        model = rewrite(model, patterns)
    return model
