"""The numba back end, for CPU tensors."""

import numpy as np
import torch

from torchitl.kernels.interface import Backend, FastForm
from torchitl.kernels.numba.fast_forms import sums
from torchitl.kernels.numba.fast_forms.cka import cka
from torchitl.kernels.numba.fast_forms.errors import correntropy, entropy, mee
from torchitl.kernels.numba.fast_forms.gram import gram, linear_gram
from torchitl.kernels.numba.fast_forms.pair_median import pair_median
from torchitl.kernels.numba.fast_forms.pairwise_forces import pairwise_forces
from torchitl.kernels.numba.fast_forms.rms_width import rms_width
from torchitl.kernels.numba.fast_forms.slopes import field_slope, mmd_slope, total_slope
from torchitl.kernels.numba.fast_forms.spectral_entropy import (
    matrix_entropies,
    of_two_matrices,
    spectral_entropy,
)
from torchitl.kernels.numba.measures import forms
from torchitl.kernels.numba.moments import moments
from torchitl.kernels.operations import public
from torchitl.kernels.operations.cauchy_schwarz import CSDivergence
from torchitl.kernels.operations.correntropy import Correntropy, CorrentropyOfEach
from torchitl.kernels.operations.gram import Gram
from torchitl.kernels.operations.hsic import CKA, HSIC
from torchitl.kernels.operations.inner_products import InnerProducts
from torchitl.kernels.operations.log_sum import FieldSlope, LogSum, TotalSlope
from torchitl.kernels.operations.matrix_entropies import MatrixEntropies
from torchitl.kernels.operations.mee import MEE, ErrorEntropy, MEEOfEach, MEEWithWidths
from torchitl.kernels.operations.mmd import MMD, MMDSlope
from torchitl.kernels.operations.pair_median import PairMedian
from torchitl.kernels.operations.pairwise_forces import PairwiseForces
from torchitl.kernels.operations.rms_width import RmsWidth
from torchitl.kernels.operations.rule_width import RuleWidth
from torchitl.kernels.operations.shared import SharedFields
from torchitl.kernels.operations.spectral_entropy import SpectralEntropy


def _check(device: torch.device) -> None:
    if device.type != "cpu":
        raise RuntimeError(f"the numba back end takes CPU tensors, got one on {device}")


_FORMS: dict[type, FastForm] = {
    public.OfOneSet: forms.of_one_set,
    public.AtPoints: forms.at_points,
    public.OfTwoSets: forms.of_two_sets,
    public.OfPartners: forms.of_partners,
    public.OfTwoVariables: forms.of_two_variables,
    public.OfConditionals: forms.of_conditionals,
    public.OfMatrices: of_two_matrices,
    public.OfGroups: forms.of_groups,
    RuleWidth: forms.of_rule,
    CSDivergence: forms.as_public(forms.of_two_sets, public.OfTwoSets, "cs_divergence"),
    MMD: forms.as_public(forms.of_two_sets, public.OfTwoSets, "mmd"),
    HSIC: forms.as_public(forms.of_two_variables, public.OfTwoVariables, "hsic"),
    LogSum: sums.log_sum,
    FieldSlope: field_slope,
    TotalSlope: total_slope,
    MMDSlope: mmd_slope,
    SharedFields: sums.shared_fields,
    MEE: mee.loss,
    MEEWithWidths: mee.loss,
    MEEOfEach: mee.loss,
    ErrorEntropy: entropy.loss,
    Correntropy: correntropy.loss,
    CorrentropyOfEach: correntropy.loss,
    RmsWidth: rms_width,
    PairMedian: pair_median,
    PairwiseForces: pairwise_forces,
    CKA: cka,
    InnerProducts: linear_gram,
    Gram: gram,
    SpectralEntropy: spectral_entropy,
    MatrixEntropies: matrix_entropies,
}
# NaN and inf pass silently, as in torch.
_SILENT = {kind: np.errstate(all="ignore")(form) for kind, form in _FORMS.items()}

BACKEND = Backend("numba", moments, _SILENT, _check)
