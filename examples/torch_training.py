"""The layer in a PyTorch loop: variable projection for sums of two decaying exponentials.

The 200 signals share their two rates, which are learned. Their amplitudes are linear, so `solve`
finds them exactly in every step. Usage: python torch_training.py [steps]
"""

import sys

import torch
from tqdm import trange

import jaxwls

STEPS = int(sys.argv[1]) if len(sys.argv) > 1 else 1000
torch.manual_seed(0)
time, true_rates = torch.linspace(0, 5, 100)[:, None], torch.tensor([0.5, 3.0])
noise = 0.002 * (1 + time)  # later samples are noisier
signals = torch.exp(-time * true_rates) @ torch.rand(2, 200) + noise * torch.randn(100, 200)
w = noise[:, 0] ** -2

log_rates = torch.nn.Parameter(torch.tensor([0.0, 0.5]))
optimizer = torch.optim.Adam([log_rates], lr=0.05)
for _ in trange(STEPS):
    X = torch.exp(-time * log_rates.exp())
    amplitudes = jaxwls.solve(X, signals, w, multi_target=True)
    loss = (w[:, None] * (signals - X @ amplitudes) ** 2).mean().log()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

rates = log_rates.detach().exp()
print(f"Learned rates {rates.numpy()}, true rates {true_rates.numpy()}")
torch.testing.assert_close(rates, true_rates, rtol=0.02, atol=0)
