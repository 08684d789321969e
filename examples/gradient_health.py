"""Plant two faults in a small network on scikit-learn's digits, and let health() find them.

python examples/gradient_health.py [picture.png]
"""

import sys
from collections import OrderedDict

import torch
from sklearn.datasets import load_digits
from torch import nn

import gradpipe as gp
from gradpipe.torch import Optimizer

torch.manual_seed(0)
images, labels = map(torch.tensor, load_digits(return_X_y=True))
layers = OrderedDict(
    stem=nn.Linear(64, 64),
    squash=nn.Sigmoid(),
    hidden=nn.Linear(64, 64),
    relu=nn.ReLU(),
    head=nn.Linear(64, 10),
)
model = nn.Sequential(layers)
processors = [gp.SkipNonFinite(), gp.SummaryGradient(), gp.GlobalNormClip(1.0)]
optimizer = Optimizer(torch.optim.SGD(model.parameters(), 0.3), processors, model=model)

for step in range(600):
    if step == 300:  # Fault 1: the sigmoid saturates, and the stem's gradient vanishes.
        nn.init.constant_(model.stem.bias, -16.0)
    batch = torch.randint(len(images), (64,))
    loss = nn.functional.cross_entropy(model(images[batch].float() / 16), labels[batch])
    if step == 150:  # Fault 2: a square root at 0. The loss is fine, but a gradient is NaN.
        loss = loss + (0 * model.hidden.weight).sum().sqrt()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()

print(optimizer.health())
optimizer.health().plot(sys.argv[1] if len(sys.argv) > 1 else "health.png")
