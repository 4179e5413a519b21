"""A neuron against scikit-learn's Gaussian process."""

import numpy as np
import pytest
import torch
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import ConstantKernel, RationalQuadratic

from kstgp_fast import functional as F

from ..support.contract import inputs, neurons

each_mean = pytest.mark.parametrize("mean", ["zero", "linear"])


def regressor(parameters, index, mean, variance=1.0):
    """A fitted process for one neuron's residuals, and its prior mean."""
    control_x, control_y, lengthscale, alpha, noise = (p[index].numpy() for p in parameters)
    line = np.poly1d(np.polyfit(control_x, control_y, 1) if mean == "linear" else [0])
    kernel = ConstantKernel(variance) * RationalQuadratic(float(lengthscale), float(alpha))
    process = GaussianProcessRegressor(kernel, alpha=variance * float(noise), optimizer=None)
    return process.fit(control_x[:, None], control_y - line(control_x)), line


@pytest.fixture
def parameters():
    return [tensor.double() for tensor in neurons((5,))]


@each_mean
def test_mean(route, parameters, mean):
    x = 2 * inputs(30, 5).double()
    y = F.gp_activation(*(t.to(route.device) for t in (x, *parameters)), mean=mean).cpu()
    for index in range(5):
        process, line = regressor(parameters, index, mean)
        want = process.predict(x[:, index, None].numpy()) + line(x[:, index].numpy())
        np.testing.assert_allclose(y[:, index], want, rtol=1e-9, atol=1e-11)


def test_variance(parameters):
    x = 2 * inputs(30, 1).double()
    variance = F.posterior_variance(x, parameters[0], *parameters[2:])
    assert variance.shape == (30, 5)
    for index in range(5):
        _, sd = regressor(parameters, index, "zero")[0].predict(x.numpy(), return_std=True)
        np.testing.assert_allclose(variance[:, index], sd**2, rtol=1e-9)


@each_mean
def test_log_marginal_likelihood(parameters, mean):
    got = F.log_marginal_likelihood(*parameters, mean=mean)
    want = [regressor(parameters, k, mean)[0].log_marginal_likelihood_value_ for k in range(5)]
    np.testing.assert_allclose(got, want, rtol=1e-9)


def test_profiled_likelihood_is_the_maximum_over_signal_variance(parameters):
    got = F.log_marginal_likelihood(*parameters, profile=True)[0]
    scan = [
        regressor(parameters, 0, "zero", variance)[0].log_marginal_likelihood_value_
        for variance in np.logspace(-1, 3, 150)
    ]
    assert 0 <= got - max(scan) < 2e-3


def test_both_are_differentiable(parameters):
    leaves = [tensor[:2].clone().requires_grad_() for tensor in parameters]
    assert torch.autograd.gradcheck(F.log_marginal_likelihood, leaves, fast_mode=True)
    x = inputs(3, 2).double().requires_grad_()
    assert torch.autograd.gradcheck(
        F.posterior_variance, [x, leaves[0], *leaves[2:]], fast_mode=True
    )
