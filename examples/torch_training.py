"""A compiled PyTorch module: variable projection for sums of two decaying exponentials.

The 200 signals share their two rates, which are learned. Their amplitudes are linear, so `solve`
finds them exactly in every step. Usage: python torch_training.py [steps]
"""

import sys

import torch
from tqdm import trange

import jaxwls


class Decays(torch.nn.Module):
    """Explains each signal by its best mixture of exponentials."""

    def __init__(self, log_rates):
        super().__init__()
        self.log_rates = torch.nn.Parameter(log_rates)

    def forward(self, time, signals, w):
        X = torch.exp(-time * self.log_rates.exp())
        amplitudes = jaxwls.solve(X, signals, w, multi_target=True)
        return X @ amplitudes


STEPS = int(sys.argv[1]) if len(sys.argv) > 1 else 1000
torch.manual_seed(0)
time, true_rates = torch.linspace(0, 5, 100)[:, None], torch.tensor([0.5, 3.0])
noise = 0.002 * (1 + time)  # later samples are noisier
signals = torch.exp(-time * true_rates) @ torch.rand(2, 200) + noise * torch.randn(100, 200)
w = noise[:, 0] ** -2

model = Decays(torch.tensor([0.0, 0.5]))
model.compile(fullgraph=True)
optimizer = torch.optim.Adam(model.parameters(), lr=0.05)
for _ in trange(STEPS):
    loss = (w[:, None] * (signals - model(time, signals, w)) ** 2).mean().log()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

rates = model.log_rates.detach().exp()
print(f"Learned rates {rates.numpy()}, true rates {true_rates.numpy()}")
torch.testing.assert_close(rates, true_rates, rtol=0.02, atol=0)
