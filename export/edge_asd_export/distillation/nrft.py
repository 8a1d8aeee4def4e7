"""Noise-robust feature transformations (NRFT). They affect clustering only, and are not exported.

Features have shape (clips, dim). Each function returns a (dim, components) projection matrix.
"""

import numpy as np
from scipy.linalg import eigh
from sklearn.decomposition import PCA

_MAX_GEVD_SUBSPACE_DIM = 64
# Limits the gain of directions in which the few noise clips have almost no variance by chance.
_DIAGONAL_LOADING = 1e-2


def fit_pca(clean_features: np.ndarray, component_count: int) -> np.ndarray:
    """Return the principal components of the noise-free machine's features."""
    component_count = min(component_count, len(clean_features) - 1, clean_features.shape[1])
    return PCA(component_count, random_state=0).fit(clean_features.astype(float)).components_.T


def fit_gevd(features: np.ndarray, noise_features: np.ndarray, component_count: int) -> np.ndarray:
    """Return the directions with the highest ratio of variance to noise variance. They whiten the noise."""
    subspace_dim = min(_MAX_GEVD_SUBSPACE_DIM, len(noise_features) - 1)
    basis = fit_pca(np.concatenate([features, noise_features]), subspace_dim)
    covariance, noise_covariance = (
        np.atleast_2d(np.cov(matrix @ basis, rowvar=False)) for matrix in (features, noise_features)
    )
    dim = len(noise_covariance)
    noise_covariance += (_DIAGONAL_LOADING * noise_covariance.trace() / dim + 1e-12) * np.eye(dim)
    return basis @ eigh(covariance, noise_covariance)[1][:, ::-1][:, :component_count]
